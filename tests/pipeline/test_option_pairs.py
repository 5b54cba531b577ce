"""Every pair of options, on a plain, a quantised and an MTP model, within a few runs each."""

import itertools
import random

import pytest

import reap_hub
from reap_hub import Recipe
from reap_hub.errors import OptionError
from reap_hub.planning.resources import MemoryEstimate
from tests import oracle
from tests.architecture.test_mtp import with_mtp
from tests.evaluation import local_tasks
from tests.pipeline.test_resume import cut_off
from tests.quantisation.checkpoints import quantise

CHOICES = {
    "size": [{"keep": 10}, {"ratio": "0.25,0.5"}],
    "criterion": [{}, {"criterion": "energy"}],
    "balance": [{}, {"balance": True}],
    "repair": [{}, {"repair": True}],
    "evaluation": [{}, {"no_eval": True}, {"compare": True}],
    "tasks": [False, True],
    "scores": [False, True],
    "shards": [{}, {"max_shard_size": "300KB"}],
    "target": ["folder", "hub", "review"],
    "spilled": [False, True],
    "resumed": [False, True],
}


def covering_runs(choices):
    """Greedy: each run is the one of some seeded draws that covers the most pairs still open."""
    generator, runs = random.Random(0), []
    values = [(name, index) for name in choices for index in range(len(choices[name]))]
    open_pairs = {(a, b) for a, b in itertools.combinations(values, 2) if a[0] != b[0]}
    while open_pairs:
        draws = [[(n, generator.randrange(len(c))) for n, c in choices.items()] for _ in range(300)]
        best = max(draws, key=lambda run: len(open_pairs & set(itertools.combinations(run, 2))))
        open_pairs -= set(itertools.combinations(best, 2))
        runs.append({name: choices[name][index] for name, index in best})
    return runs


RUNS = {
    "plain": covering_runs(CHOICES),
    "mtp": covering_runs(CHOICES),
    "quantised": covering_runs(CHOICES | {"repair": [{}]}),
}


@pytest.mark.parametrize(
    ("kind", "number"), [(kind, n) for kind, runs in RUNS.items() for n in range(len(runs))]
)
def test_pairs(kind, number, hub, tiny, tmp_path, texts, monkeypatch, save_at_every_layer):
    run = RUNS[kind][number]
    source = {
        "plain": lambda: tiny("mixtral"),
        "mtp": lambda: with_mtp("mellum", tmp_path / "source", monkeypatch),
        "quantised": lambda: quantise("fp8_block", tmp_path / "source")[0],
    }[kind]()
    recipe = Recipe(max_length=48, **texts | {"calibration": [texts["calibration"], "sample:8"]})
    for options in (value for value in run.values() if isinstance(value, dict)):
        recipe = recipe.replace(**options)
    if run["tasks"]:
        folder = local_tasks.write(tmp_path / "tasks")
        recipe = recipe.replace(tasks=local_tasks.NAMES[:1], task_path=folder, task_limit=2)
    expected = reap_hub.prune(source, tmp_path / "expected-{ratio}", recipe)

    if run["scores"]:
        recipe = recipe.replace(scores=expected.location)
    if run["spilled"]:
        monkeypatch.setattr(MemoryEstimate, "activation_budget", 0)
    command, target = reap_hub.push, "me/out-{ratio}"
    if run["target"] == "folder":
        command, target = reap_hub.prune, tmp_path / "out-{ratio}"
    recipe = recipe.replace(review=run["target"] == "review")
    if run["resumed"]:
        cut_off(command, source, target, recipe)
    result = command(source, target, recipe)

    for got, wanted in zip((result, *result.siblings), (expected, *expected.siblings), strict=True):
        for field in ("layers", "evaluation", "comparison", "tasks"):
            assert getattr(got.report, field) == getattr(wanted.report, field), field
        model = got.report.target if got.commit else got.location
        reap_hub.verify(model, revision=got.commit, source=source)
    report = expected.report
    assert bool(report.tasks) == run["tasks"] and bool(report.comparison) == recipe.compare
    assert {bool(x.repair) for x in report.layers if not x.mtp} == {recipe.repair}
    if report.evaluation and kind != "quantised":
        models = [oracle.load(folder) for folder in (source, expected.location)]
        rows = oracle.token_rows(source, texts["eval_data"], 48)
        oracle.assert_quality(report, oracle.quality(*models, rows))


def test_the_pairs_that_exclude_each_other(tmp_path):
    with pytest.raises(OptionError, match="exclude each other"):
        Recipe(compare=True, no_eval=True)
    with pytest.raises(OptionError, match="the source is FP8"):
        reap_hub.plan(quantise("fp8_block", tmp_path)[0], Recipe(repair=True))
