"""Scores and pruned models, against naive computations on the whole model."""

import json

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import reap_hub
from reap_hub import Recipe
from tests import oracle

FAMILIES = ["mixtral", "qwen2_moe", "qwen3_moe", "granitemoe"]
# Sigmoid and bias, expert biases, identity experts, a norm after each expert, matrices in one run.
OTHER_ROUTERS = ["deepseek_v3", "gpt_oss", "longcat_flash", "ergo", "dbrx", "inkling2_loop_text"]


@pytest.mark.parametrize("family", FAMILIES + OTHER_ROUTERS)
def test_scores_equal_the_oracle(family, tiny, tmp_path, texts):
    source = tiny(family)
    report = reap_hub.prune(source, tmp_path / "out", Recipe(**texts)).report
    rows = oracle.token_rows(source, texts["calibration"])
    expected = oracle.reap_scores(oracle.load(source), rows)
    assert len(report.layers) == len(expected)
    for layer, scores in zip(report.layers, expected.values(), strict=True):
        assert layer.scores == pytest.approx(scores, rel=1e-4)
        if family in FAMILIES:
            assert list(layer.kept) == sorted(np.argsort(scores)[4:])
            assert sum(layer.tokens) == 2 * sum(map(len, rows)), "padding must not count"


def test_llama4_is_scored_by_what_each_expert_adds(tiny, tmp_path, texts):
    source = tiny("llama4_text")
    report = reap_hub.prune(source, tmp_path / "out", Recipe(**texts)).report
    model, norms = oracle.load(source), []
    experts = model.model.layers[0].feed_forward.experts
    experts.register_forward_hook(lambda *call: norms.append(call[2].norm(dim=1).view(16, -1)))
    for row in oracle.token_rows(source, texts["calibration"]):
        oracle.logits(model, row)
    norms = torch.cat(norms, dim=1)
    expected = norms.sum(1) / (norms > 0).sum(1)
    assert report.layers[0].scores == pytest.approx(expected.tolist(), rel=1e-4)


class RoutersWithout(TorchFunctionMode):
    """No token can choose a dropped expert."""

    def __init__(self, model, report):
        super().__init__()
        routers = [p for p in model.parameters() if p.shape == (16, 96)]
        self.kept = {id(p): list(x.kept) for p, x in zip(routers, report.layers, strict=True)}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.nn.functional.linear and (kept := self.kept.get(id(args[1]))):
            result[..., [e for e in range(16) if e not in kept]] = -torch.inf
        return result


@pytest.mark.parametrize("family", FAMILIES)
def test_pruned_model_is_the_source_without_those_experts(family, tiny, tmp_path, texts):
    report = reap_hub.prune(tiny(family), tmp_path / "out", Recipe(keep=9, **texts)).report
    source, row = oracle.load(tiny(family)), torch.arange(3, 90)
    actual = oracle.logits(oracle.load(tmp_path / "out"), row)
    assert not torch.allclose(actual, oracle.logits(source, row), atol=1e-2)
    with RoutersWithout(source, report):
        torch.testing.assert_close(actual, oracle.logits(source, row), rtol=1e-4, atol=1e-4)


def test_config_changes_only_in_the_count(mixtral, tmp_path, texts):
    config = json.loads((mixtral / "config.json").read_text())
    extra = {"num_experts": 16, "note": "é", "vision_config": {"num_experts": 16}}
    text = json.dumps(config | extra, indent="\t", ensure_ascii=False).replace("1e-05", "1.0E-5")
    (mixtral / "config.json").write_bytes(text.replace("\n", "\r\n").encode())
    reap_hub.prune(mixtral, tmp_path / "out", Recipe(**texts))
    expected = text.replace('experts": 16', 'experts": 12', 2).replace("\n", "\r\n")
    assert (tmp_path / "out/config.json").read_bytes() == expected.encode()


def test_side_files_of_a_public_repo_go_along_and_other_weights_do_not(
    hub, mixtral, tmp_path, texts
):
    from safetensors.torch import save

    kept = {
        "LICENSE": b"terms",
        "preprocessor_config.json": b"{}",
        "extra_embeddings.bin": b"small",
        "audio_tokenizer/model.safetensors": save({"codebook": torch.ones(1000, 1000)}),
    }
    omitted = {
        "consolidated.safetensors": b"x",
        "params.json": b"{}",
        "original/weights.pth": b"x",
        "model-q4.gguf": b"x",
        "pytorch_model.bin.index.json": b"{}",
        "fp8/model.safetensors": save({"layers.0.experts.0.w": torch.ones(1)}),
        "fp8/model.safetensors.index.json": b"{}",
        "backup/all.pt": bytes(2_000_000),
    }
    omitted |= dict.fromkeys(["training_args.bin", "nohup.out", "wandb/run.json"], b"secret")
    private = {".env": b"secret"}
    for name, content in (kept | omitted | private).items():
        (mixtral / name).parent.mkdir(exist_ok=True)
        (mixtral / name).write_bytes(content)
    out = tmp_path / "out"
    hub.seed("acme/moe", mixtral)
    report = reap_hub.prune("acme/moe", out, Recipe(**texts)).report
    assert report.omitted_files == tuple(sorted(omitted))
    assert {name: (out / name).read_bytes() for name in kept} == kept
    assert not any((out / name).exists() for name in omitted | private)


def test_rows_are_held_out_by_default(tiny, tmp_path, texts):
    recipe = Recipe(calibration=texts["calibration"])
    report = reap_hub.prune(tiny("mixtral"), tmp_path / "out", recipe).report
    assert (report.calibration[0].rows, report.evaluation.overall.rows) == (15, 1)
    assert report.recipe.max_length == 256, "the model's limit"


def test_each_source_has_its_own_figures(tiny, tmp_path, texts):
    source, files = tiny("mixtral"), [texts["calibration"], texts["eval_data"]]
    both = Recipe(calibration=files, no_eval=True, batch_tokens=300)
    mixed = reap_hub.prune(source, tmp_path / "mixed", both).report
    alone = reap_hub.prune(source, tmp_path / "alone", Recipe(**texts)).report
    assert mixed.layers[3].statistics[0].tokens == alone.layers[3].statistics[0].tokens
    assert sum(mixed.layers[3].statistics[1].tokens) == 2 * mixed.calibration[1].tokens

    recipe = Recipe(calibration="sample:20", eval_data=files, eval_samples=32)
    sources = reap_hub.prune(source, tmp_path / "out", recipe).report.evaluation.sources
    models = oracle.load(source), oracle.load(tmp_path / "out")
    for file, quality in zip(files, sources, strict=True):
        expected = oracle.quality(*models, oracle.token_rows(source, file))
        assert quality.model_dump(include=set(expected)) == pytest.approx(expected, rel=1e-3)
        assert quality.increase_interval[0] < quality.increase < quality.increase_interval[1]


def test_activations_on_disk_give_the_same_result(tiny, tmp_path, texts, monkeypatch):
    from reap_hub.planning.resources import MemoryEstimate

    source, work = tiny("mixtral"), tmp_path / "work"
    expected = reap_hub.prune(source, tmp_path / "memory", Recipe(**texts)).report
    monkeypatch.setattr(MemoryEstimate, "activation_budget", 200_000)
    spilled = []
    report = reap_hub.prune(
        source,
        tmp_path / "disk",
        Recipe(work_dir=work, **texts),
        progress=lambda step: spilled.extend(work.rglob("activations-*")),
    ).report
    assert spilled
    assert (report.layers, report.evaluation) == (expected.layers, expected.evaluation)
    assert list(work.iterdir()) == []


def test_planted_super_expert_is_protected(mixtral, tmp_path, texts):
    recipe = Recipe(criterion="frequency", **texts)
    layer = reap_hub.prune(mixtral, tmp_path / "before", recipe).report.layers[3]
    rare = min((e for e in range(16) if layer.tokens[e]), key=layer.tokens.__getitem__)
    assert rare not in layer.kept
    weights = oracle.tensors(mixtral)
    weights[f"model.layers.3.block_sparse_moe.experts.{rare}.w2.weight"] *= 200
    oracle.save(mixtral, weights)
    result = reap_hub.prune(mixtral, tmp_path / "after", recipe)
    assert [x.protected for x in result.report.layers] == [(), (), (), (rare,)]
    assert rare in result.report.layers[3].kept
    assert b"super expert" in result.card["README.md"].lower()


def test_tasks_are_scored_in_the_pass(tiny, tmp_path, texts):
    from tests.evaluation import local_tasks

    source, folder = tiny("mixtral"), local_tasks.write(tmp_path / "tasks")
    recipe = Recipe(tasks=local_tasks.NAMES, task_path=folder, **texts)
    report = reap_hub.prune(source, tmp_path / "out", recipe).report
    local_tasks.assert_equal_to_the_harness(report, source, tmp_path / "out", folder)
    assert report.recipe.task_path == ("tasks",)
