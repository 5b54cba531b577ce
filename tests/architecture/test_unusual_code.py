"""Custom code that does what could go wrong silently, against the same code run whole."""

import functools
import importlib.util
import logging

import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import reap_hub
from reap_hub import Recipe
from reap_hub.errors import ModelError
from reap_hub.planning.resources import MemoryEstimate
from tests import oracle
from tests.architecture.test_remote_code import toy  # noqa: F401
from tests.pipeline.test_resume import assert_same, cut_off

LOOP = "        for layer in self.layers:\n            (hidden,) = layer(hidden)\n"
INIT = "        self.embed = nn.Embedding(config.vocab_size, config.hidden_size)\n"
WAVES = "torch.arange(256.0 * 32).sin().view(256, 32)"


@pytest.fixture
def changed(toy, texts, monkeypatch, save_at_every_layer):  # noqa: F811
    """The toy model with four layers and some other lines. All of its activations wait on disk."""
    monkeypatch.setattr(MemoryEstimate, "activation_budget", 0)

    def change(loop=LOOP, init="", top=""):
        code = (file := toy / "modeling_toy.py").read_text().replace("300, 32, 2", "300, 32, 4")
        file.write_text(code.replace(LOOP, loop).replace(INIT, INIT + init) + top)
        spec = importlib.util.spec_from_file_location("changed_toy", file)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        monkeypatch.setitem(importlib.sys.modules, "changed_toy", module)
        oracle.edit_config(toy, num_hidden_layers=4)
        torch.manual_seed(0)
        model = module.ToyForCausalLM(module.ToyConfig()).eval()
        for parameter in model.parameters():
            parameter.data.normal_(std=0.2)
        oracle.save(toy, model.state_dict())
        return model

    return change


@pytest.fixture
def recipe(texts):
    return Recipe(trust_remote_code=True, **texts | {"batch_tokens": 100})


@pytest.mark.parametrize(
    "lines",
    [
        {
            "top": f"\nimport functools\n@functools.cache\ndef waves(n):\n    return {WAVES} * n\n",
            "loop": "        for index, layer in enumerate(self.layers):\n"
            "            table = waves(index // 2 + 1)\n"
            "            (hidden,) = layer(hidden)\n"
            "            hidden = hidden + table[: hidden.shape[1]]\n",
        },
        {
            "init": "        self.cache = {}\n",
            "loop": f"        table = self.cache.setdefault(0, {WAVES})\n"
            + LOOP.replace("(hidden)", "(hidden + table[: hidden.shape[1]])"),
        },
        {
            "loop": "        for layer in self.layers:\n"
            "            hidden.data.copy_(layer(hidden)[0])\n"
        },
        {
            "init": f"        self.register_buffer('table', {WAVES}, persistent=False)\n"
            "        self.scale = torch.ones(32) / 2\n",
            "loop": "        hidden = hidden + self.scale * self.table[: hidden.shape[1]]\n" + LOOP,
        },
        {
            "top": "\nPLACES, plain = torch.arange(999), Layer.forward\n"
            "Layer.forward = lambda s, places, h: plain(s, h + places[: h.shape[1], None] % 2)\n",
            "loop": LOOP.replace("(hidden)", "(PLACES, hidden)"),
        },
    ],
    ids=[
        "function cache",
        "module's dict",
        "write through data",
        "tables made in __init__",
        "positions first",
    ],
)
def test_the_result_is_the_whole_models(lines, changed, toy, recipe, tmp_path):  # noqa: F811
    model = changed(**lines)
    report = reap_hub.prune(toy, tmp_path / "out", recipe).report
    expected = oracle.quality(model, model, oracle.token_rows(toy, recipe.eval_data[0]))
    oracle.assert_quality(report, {"original_perplexity": expected["original_perplexity"]}, 1e-5)


def test_a_buffer_that_nothing_sets_is_refused(tiny, tmp_path, texts, monkeypatch):
    monkeypatch.setattr("reap_hub.architecture.internals.initialise", lambda *_: None)
    with pytest.raises(ModelError, match="inv_freq is neither in the checkpoint nor set"):
        reap_hub.prune(tiny("mixtral"), tmp_path / "out", Recipe(**texts))


def test_a_model_that_repeats_a_layer_unannounced_is_refused(changed, toy, recipe, tmp_path):  # noqa: F811
    changed(loop=LOOP * 2)
    with pytest.raises(ModelError, match="more than once"):
        reap_hub.prune(toy, tmp_path / "out", recipe)


@pytest.mark.parametrize(
    ("state", "restarts"),
    [
        ("class State:\n    __slots__ = ('total',)", False),
        ("def State():\n    return lambda: None", True),
    ],
    ids=["slots", "function"],
)
def test_state_that_a_save_could_miss(state, restarts, changed, toy, recipe, tmp_path, caplog):  # noqa: F811
    loop = (
        "        state = State()\n        state.total = hidden * 0\n"
        "        for layer in self.layers:\n"
        "            (hidden,) = layer(hidden, state)\n"
        "            state.total = state.total + hidden\n"
    )
    wrapper = (
        "\nplain = Layer.forward\nLayer.forward = lambda s, h, state: plain(s, h + state.total)"
    )
    changed(loop=loop, top=f"\n{state}{wrapper}\n")
    expected = reap_hub.prune(toy, tmp_path / "whole", recipe)
    cut_off(reap_hub.prune, toy, tmp_path / "out", recipe)
    with caplog.at_level(logging.INFO, "reap_hub"):
        assert_same(reap_hub.prune(toy, tmp_path / "out", recipe), expected)
    assert ("gave another result" if restarts else "Resuming after") in caplog.text


def test_a_call_leaves_the_process_as_it_was(tiny, tmp_path, texts, monkeypatch):
    monkeypatch.setattr("reap_hub.heap._glibc", lambda: type("Libc", (), {"malloc_trim": int}))
    reap_hub.prune(tiny("mixtral"), tmp_path / "out", Recipe(**texts))
    assert not isinstance(ALL_ATTENTION_FUNCTIONS["sdpa"], functools.partial)
