"""Repos that bring their own Python code."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import reap_hub
from reap_hub import Recipe
from reap_hub.errors import ModelError, OptionError
from tests import oracle, zoo
from tests.architecture import modeling_toy


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    torch.manual_seed(0)
    model = modeling_toy.ToyForCausalLM(modeling_toy.ToyConfig())
    zoo.randomise(model)
    model.save_pretrained(folder := tmp_path / "toy")
    zoo.byte_tokenizer().save_pretrained(folder)
    shutil.copy(modeling_toy.__file__, folder)
    classes = {"AutoConfig": "ToyConfig", "AutoModelForCausalLM": "ToyForCausalLM"}
    oracle.edit_config(folder, auto_map={k: f"modeling_toy.{v}" for k, v in classes.items()})
    return folder


def test_custom_code_needs_the_flag(toy, tmp_path, texts):
    (toy / "modeling_toy.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(ModelError, match="--trust-remote-code"):
        reap_hub.prune(toy, tmp_path / "out", Recipe(**texts))


def test_custom_experts_cannot_be_repaired(toy):
    with pytest.raises(OptionError, match="own code hides"):
        reap_hub.plan(toy, Recipe(trust_remote_code=True, repair=True))


def test_a_router_and_a_list_of_experts(toy, tmp_path, texts):
    out = tmp_path / "out"
    report = reap_hub.prune(toy, out, Recipe(trust_remote_code=True, **texts)).report
    original, pruned = (oracle.load(folder, trust_remote_code=True) for folder in (toy, out))
    oracle.assert_kept_bytes(toy, out, report)
    rows = oracle.token_rows(toy, texts["eval_data"])
    oracle.assert_quality(report, oracle.quality(original, pruned, rows))
    reap_hub.verify(out, source=toy, trust_remote_code=True)

    block, inputs = original.model.layers[1].moe, []
    block.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0]))
    for row in oracle.token_rows(toy, texts["calibration"]):
        oracle.logits(original, row)
    with torch.no_grad():
        gates = block.gates(hidden := torch.cat(inputs))
        norms = torch.stack([expert(hidden).norm(dim=1) for expert in block.experts], dim=1)
    expected = (gates * norms).sum(0) / (gates > 0).sum(0)
    assert report.layers[1].scores == pytest.approx(expected.tolist(), rel=1e-4)


def test_a_built_in_architecture_runs_without_its_code(tiny, tmp_path, texts):
    """As Kimi K2 does, under a model type that transformers does not know."""
    source = Path(shutil.copytree(tiny("deepseek_v3"), tmp_path / "kimi"))
    (source / "modeling_deepseek.py").write_text("raise SystemExit('it ran')")
    auto_map = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "modeling_deepseek.Anything")
    oracle.edit_config(source, model_type="kimi_k2", auto_map=auto_map)
    reap_hub.prune(source, tmp_path / "out", Recipe(**texts))
    reap_hub.prune(tiny("deepseek_v3"), tmp_path / "plain", Recipe(**texts))
    oracle.assert_same_weights(tmp_path / "out", tmp_path / "plain")
    assert "it ran" in (tmp_path / "out/modeling_deepseek.py").read_text()
    assert json.loads((tmp_path / "out/config.json").read_text())["auto_map"] == auto_map
