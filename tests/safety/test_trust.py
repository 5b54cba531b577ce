"""What is taken as given: a source's bytes, an earlier run's work, and the options."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save

import reap_hub
from reap_hub import Recipe
from reap_hub.checkpoint.hub_hashes import xet_hash
from tests import oracle, zoo
from tests.pipeline.test_resume import cut_off


def change_in_place(folder, change):
    """Sizes and modification times stay."""
    for shard in Path(folder).glob("*.safetensors"):
        stat, tensors = shard.stat(), load(shard.read_bytes())
        shard.write_bytes(save({n: change(n, t) for n, t in tensors.items()}, {"format": "pt"}))
        assert shard.stat().st_size == stat.st_size
        os.utime(shard, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_scores_notice_one_changed_value(run):
    zoo.build("gpt_oss", "stacked")
    run("prune", "stacked", "first")
    again = ["--scores=first", "--no-eval"]
    oracle.save("stacked", oracle.tensors("stacked"))
    run("prune", "stacked", "resharded", *again, plain=True)

    def change(name, tensor):
        tensor.view(-1)[-1] += name.endswith("2.mlp.experts.down_proj")
        return tensor

    change_in_place("stacked", change)
    assert "other weights" in run("prune", "stacked", "out", *again, plain=True, exits=2)


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize("at", ["model.layers.3", "publishing"])
def test_resuming_notices_changed_weights(on_hub, at, texts, save_at_every_layer):
    command, recipe = reap_hub.push if on_hub else reap_hub.prune, Recipe(max_kl=9, **texts)
    cut_off(command, "src", "me/out", recipe.replace(max_shard_size="300KB"), at=at)
    change_in_place("src", lambda _, tensor: tensor * (1 + torch.rand(tensor.shape)))
    report = command("src", "me/out", recipe.replace(max_shard_size="300KB")).report
    expected = reap_hub.prune("src", "fresh", recipe).report
    assert (report.layers, report.evaluation) == (expected.layers, expected.evaluation)
    reap_hub.verify("me/out", source="src")


@pytest.mark.parametrize(
    ("name", "xet"), [("safetensors", False), ("safetensors", True), ("LICENSE", False)]
)
def test_verify_holds_the_source_to_the_hubs_hashes(name, xet, hub, run, write):
    write("src/LICENSE", "x" * 5000)
    hub.seed("acme/moe", "src")
    path, entry = next(i for i in hub.repos["acme/moe"].files("main").items() if name in i[0])
    blob = hub.blob(entry["sha256"])
    if xet:
        entry["xet"] = xet_hash(blob)
        blob = blob.rename(hub.blob(entry["xet"]))
    run("prune", "acme/moe", "sound")
    run("verify", "sound")
    blob.write_bytes(blob.read_bytes()[:-4] + b"\1\1\1\1")
    run("prune", "acme/moe", "out")
    for model in ("out", "sound"):
        assert f"{path} of acme/moe, as it is served" in run("verify", model, exits=9)


def test_an_unevaluated_model_has_not_passed(hub):
    recipe = Recipe(calibration="c.jsonl", no_eval=True, review=True)
    result = reap_hub.push("src", "me/out", recipe)
    assert result.passed is None and "Failed" not in hub.repos["me/out"].pulls[0]["title"]
    reap_hub.publish_reviewed("me/out", pull_request=1, commit=result.commit)


@pytest.mark.parametrize(
    "words",
    [
        "push --max-perplexity-increase=100",
        "push --skip-gate",
        "push --eval-samples=8",
        "push --task-limit=5",
        "push --task-path=src",
        "push --balance --criterion=random",
        "push --samples=12 --calibration c.jsonl:10",
        "prune --public",
        "plan --max-perplexity-increase=5",
    ],
)
def test_an_option_without_effect_is_an_error(words, run):
    command, *options = words.split()
    printed = run(command, "src", *["me/out"] * (command != "plan"), *options, exits=2)
    assert f"{options[0].partition('=')[0]} would have no effect" in printed


def test_data_that_scores_would_not_read_is_an_error(run):
    run("prune", "src", "first", "--samples=12")
    run("prune", "src", "same", "--scores=first", "--samples=12")
    run("prune", "src", "out", "--scores=first", "--samples=13", exits=2)
    run("prune", "src", "out", "--scores=first", "--calibration", "sample", exits=2)


def test_a_recipe_with_an_ignored_limit_is_an_error_unless_a_flag_overrides_it(run, write):
    write("r.yaml", "calibration: c.jsonl\nmax-perplexity-increase: 5\nno-eval: true\n")
    run("prune", "src", "out", "--config=r.yaml", plain=True, exits=2)
    run("prune", "src", "out", "--config=r.yaml")


@pytest.mark.parametrize("text", ["keep: 8\nkeep: 4", "max-length: 8\nmax_length: 8"])
def test_a_repeated_key_is_an_error(text, run, write):
    write("r.yaml", text)
    assert "twice" in run("plan", "src", "--config=r.yaml", exits=2)
