"""Multi-token-prediction layers, in the spellings that releases use."""

import dataclasses
import re
import shutil

import pytest
import torch
from transformers.modeling_layers import MtpModel

import reap_hub
from reap_hub import Recipe
from reap_hub.errors import ModelError
from tests import oracle, zoo

# Config overrides, the block's prefix, and the names of the two norms, projection and last norm.
SPELLINGS = {
    # transformers looks for this family's MTP layer at index 46.
    "glm4_moe": (
        {"num_hidden_layers": 46, "hidden_size": 32},
        "model.layers.46.",
        [f"model.layers.46.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")],
    ),
    "mellum": (
        {"num_mtp_layers": 1, "layer_types": ["sliding_attention", "full_attention"] * 2},
        "mtp.layers.0.",
        ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"],
    ),
    "qwen3_next": (
        {},
        "mtp.layers.0.",
        ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"],
    ),
}


def with_mtp(family, folder, monkeypatch):
    overrides, prefix, (first, second, projection, last) = SPELLINGS[family]
    monkeypatch.setitem(
        zoo.FAMILIES, family, dataclasses.replace(zoo.FAMILIES[family], text=overrides)
    )
    weights, generator = oracle.tensors(zoo.build(family, folder)), torch.Generator().manual_seed(0)
    width = len(weights["model.norm.weight"])
    for name, tensor in list(weights.items()):
        if name.startswith("model.layers.3."):
            noise = 1 + 0.3 * torch.randn(tensor.shape, generator=generator)
            weights[name.replace("model.layers.3.", prefix)] = tensor * noise
    weights |= {f"{name}.weight": torch.ones(width) for name in (first, second, last)}
    weights[f"{projection}.weight"] = (
        torch.randn(width, 2 * width, generator=generator) / width**0.5
    )
    oracle.save(folder, weights)
    return folder


@pytest.mark.parametrize("family", ["glm4_moe", "mellum"])
def test_layers_that_transformers_runs_are_scored(family, tmp_path, texts, monkeypatch):
    source, out = with_mtp(family, tmp_path / "source", monkeypatch), tmp_path / "out"
    result = reap_hub.prune(source, out, Recipe(**texts))
    layer = result.report.layers[-1]
    assert (layer.mtp, layer.name + ".") == (True, SPELLINGS[family][1])
    oracle.assert_kept_bytes(source, out, result.report)

    model = oracle.load(source)
    mtp = MtpModel.from_pretrained(model)

    class Draft(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mtp = mtp

        def forward(self, input_ids, use_cache):
            hidden = model.model(input_ids).last_hidden_state[:, :-1]
            positions = torch.arange(1, input_ids.shape[1])[None]
            self.logits = mtp.forward_layer(0, hidden, positions, None, input_ids[:, 1:])
            return self

    (scores,) = oracle.reap_scores(
        Draft(), oracle.token_rows(source, texts["calibration"])
    ).values()
    assert layer.scores == pytest.approx(scores, rel=1e-3)

    pruned, prompt = oracle.load(out), torch.arange(3, 12)[None]
    options = {"max_new_tokens": 6, "do_sample": False}
    assert torch.equal(
        pruned.generate(prompt, use_mtp=True, **options), pruned.generate(prompt, **options)
    )


def test_a_layer_that_fails_on_a_later_batch_is_not_taken_as_scored(tmp_path, texts, monkeypatch):
    source, calls = with_mtp("mellum", tmp_path / "source", monkeypatch), iter(range(2))
    run = MtpModel.forward_layer
    monkeypatch.setattr(MtpModel, "forward_layer", lambda *a: {0: run, 1: run}[next(calls, 2)](*a))
    with pytest.raises(KeyError):
        reap_hub.prune(source, tmp_path / "out", Recipe(**texts))


def test_layers_that_fail_to_run_are_ranked_by_their_weights(tmp_path, texts, monkeypatch):
    source = with_mtp("mellum", tmp_path / "source", monkeypatch)
    # Its MTP layer slides, and the main model then has no rotary table for that.
    oracle.edit_config(source, layer_types=["full_attention"] * 4)
    layer = reap_hub.prune(source, tmp_path / "out", Recipe(**texts)).report.layers[-1]
    assert (layer.mtp, layer.statistics, len(set(layer.scores))) == (True, (), 16)


@pytest.fixture
def idle(tmp_path, monkeypatch):
    return with_mtp("qwen3_next", tmp_path / "source", monkeypatch)


@pytest.mark.parametrize("stacked", [False, True])
def test_other_layers_are_ranked_by_their_weights(stacked, idle, tmp_path, texts):
    weights, prefix = oracle.tensors(idle), "mtp.layers.0.mlp.experts"
    names = ("gate_proj", "up_proj", "down_proj")
    gate, up, down = (
        torch.stack([weights[f"{prefix}.{e}.{n}.weight"] for e in range(16)]) for n in names
    )
    if stacked:
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith(prefix)}
        weights |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
        oracle.save(idle, weights)
    result = reap_hub.prune(idle, tmp_path / "out", Recipe(**texts))
    layer = result.report.layers[-1]
    norms = torch.cat([gate, up, down.mT], dim=1).flatten(1).norm(dim=1)
    assert (layer.statistics, list(layer.kept)) == ((), sorted(norms.topk(12).indices.tolist()))
    assert re.search(rb"MTP.* weights", result.card["README.md"])
    oracle.assert_kept_bytes(idle, tmp_path / "out", result.report)
    assert len(oracle.tensors(tmp_path / "out")["mtp.layers.0.mlp.gate.weight"]) == 12
    reap_hub.verify(tmp_path / "out", source=idle)


def test_a_separate_pool_is_left_alone(idle, tmp_path, texts):
    weights = {
        name: tensor[:8] if name == "mtp.layers.0.mlp.gate.weight" else tensor
        for name, tensor in oracle.tensors(idle).items()
        if not re.match(r"mtp.*experts\.([89]|1\d)\.", name)
    }
    oracle.save(idle, weights)
    report = reap_hub.prune(idle, tmp_path / "out", Recipe(**texts)).report
    assert "own pool" in report.notes[0]
    pruned = oracle.tensors(tmp_path / "out")
    assert all(torch.equal(pruned[name], weights[name]) for name in weights if "mtp" in name)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("mtp.layers.0.mlp.bias_of_sorts", torch.ones(16), "cannot tell how"),
        ("mtp.layers.0.mlp.experts.7.up_proj.weight", None, "covers 15 experts"),
    ],
)
def test_an_unknown_or_missing_tensor_is_refused(name, tensor, message, idle):
    weights = oracle.tensors(idle) | {name: tensor}
    oracle.save(idle, {key: value for key, value in weights.items() if value is not None})
    with pytest.raises(ModelError, match=message):
        reap_hub.plan(idle)


def test_declared_layers_that_are_not_shipped(tiny, tmp_path, texts):
    source = shutil.copytree(tiny("deepseek_v3"), tmp_path / "source")
    oracle.edit_config(source, num_nextn_predict_layers=1)
    report = reap_hub.prune(source, tmp_path / "out", Recipe(**texts)).report
    assert [layer.mtp for layer in report.layers] == [False] * 3
    assert '"num_nextn_predict_layers": 1' in (tmp_path / "out/config.json").read_text()
