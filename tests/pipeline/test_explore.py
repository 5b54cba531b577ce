"""Choosing before writing."""

import shlex
import shutil
from pathlib import Path

import pytest

import reap_hub
from reap_hub import Recipe, cli
from reap_hub.errors import OptionError, TargetError
from tests import oracle
from tests.pipeline.test_resume import Watch, cut_off


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_printed_commands_write_what_was_measured(hub, tiny, texts, capsys, monkeypatch):
    hub.seed("acme/moe", source := tiny("mixtral"))
    options = [f"--calibration={texts['calibration']}", "--eval-samples=4"]
    assert cli.run(["explore", "acme/moe", "found", *options]) == 0
    assert hub.served("/cdn/") == sum(f.stat().st_size for f in source.glob("*.safetensors"))
    assert sorted(p.name for p in Path("found").iterdir()) == ["reap_chart.png", "reap_report.json"]
    explored = reap_hub.Report.from_json(Path("found/reap_report.json").read_bytes()).explored
    by_choice = {(each.criterion, each.size.experts): each.evaluation for each in explored}
    assert by_choice.keys() == {(c, keep) for c in ("reap", "energy") for keep in (14, 12, 10, 8)}
    lines = capsys.readouterr().out.splitlines()
    commands = [shlex.split(line)[1:] for line in lines if "reap-hub prune" in line]
    assert len(commands) == 4
    watch = Watch(monkeypatch)
    for words in commands[::3]:
        assert cli.run(words) == 0
        report = reap_hub.verify(words[2])
        same_size = [e for (_, keep), e in by_choice.items() if keep == report.pruned.experts]
        assert report.evaluation == min(same_size, key=lambda e: e.overall.kl_divergence)
    assert watch.num_scored == 0


def test_explore_resumes_and_replaces_only_its_own(tiny, texts, save_at_every_layer, monkeypatch):
    arguments = (tiny("mixtral"), "found", recipe := Recipe(keep="12,6", **texts))
    expected = reap_hub.explore(tiny("mixtral"), "whole", recipe)
    cut_off(reap_hub.explore, *arguments)
    watch = Watch(monkeypatch)
    assert reap_hub.explore(*arguments).report.explored == expected.report.explored
    assert watch.run == {"model.layers.2", "model.layers.3"}
    again = recipe.replace(criterion="norm", overwrite=True)
    assert len(reap_hub.explore(tiny("mixtral"), "found", again).report.explored) == 2
    reap_hub.prune(tiny("mixtral"), "model", Recipe(**texts))
    with pytest.raises(TargetError, match="holds a model"):
        reap_hub.explore(tiny("mixtral"), "model", again)
    with pytest.raises(OptionError, match="--no-eval would have no effect"):
        reap_hub.explore(tiny("mixtral"), "other", Recipe(no_eval=True))


def test_a_list_of_counts_and_placeholders(tiny, texts):
    first = reap_hub.prune(tiny("mixtral"), "{name}-{keep}", Recipe(keep=[12, 8], **texts))
    names = [Path(result.location).name for result in (first, *first.siblings)]
    assert names == ["mixtral-REAP-1M-A0.3M-12", "mixtral-REAP-0.7M-A0.3M-8"]
    assert (
        oracle.load(names[1]).config.num_local_experts == first.siblings[0].report.recipe.keep == 8
    )
    assert len(repr(first)) < 1000


@pytest.mark.parametrize(
    ("target", "keep", "message"),
    [
        ("out-{size}", 8, "placeholder {size}"),
        ("out", "8,12", "need {ratio}, {keep} or {name}"),
        ("out-{keep}", "8,8", "both keep 8"),
    ],
)
def test_a_target_that_cannot_name_each_size(target, keep, message, tiny, texts):
    with pytest.raises(OptionError, match=message):
        reap_hub.prune(tiny("mixtral"), target, Recipe(keep=keep, **texts))


@pytest.mark.parametrize("scores", ["me/first", "me/first@refs/pr/1"])
def test_scores_of_a_model_under_review_need_none_of_its_data(scores, hub, tiny, texts):
    hub.seed("acme/moe", tiny("mixtral"))
    private = shutil.copy(texts["calibration"], "private.jsonl")
    Path("mine.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    recipe = Recipe(**texts | {"calibration": private}, chat_template="mine.jinja", review=True)
    first = reap_hub.push("acme/moe", "me/first", recipe).report
    for file in (private, "mine.jinja"):
        Path(file).unlink()
    recipe = Recipe(scores=scores, eval_data=texts["eval_data"], batch_tokens=300)
    assert reap_hub.plan("acme/moe", recipe).calibration_tokens == 0
    report = reap_hub.prune("acme/moe", "out", recipe).report
    assert (report.layers, report.calibration) == (first.layers, first.calibration)
    oracle.assert_quality(report, {"kl_divergence": first.evaluation.overall.kl_divergence})


def test_compare_prints_its_table(tiny, texts, capsys):
    words = ["prune", str(tiny("mixtral")), "out", f"--calibration={texts['calibration']}"]
    assert cli.run([*words, "--compare"]) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("reap (this model)", "energy", "frequency", "random"))


def test_a_model_that_is_pruned_twice_names_the_first(hub, tiny, texts):
    hub.seed("acme/moe", tiny("mixtral"))
    reap_hub.push("acme/moe", "me/once", Recipe(public=True, **texts))
    reap_hub.push("me/once", "me/twice", Recipe(keep=8, public=True, **texts))
    card = reap_hub.prune("me/twice", "out", Recipe(keep=4, **texts)).card["README.md"].decode()
    assert "**50% of its experts removed**" in card and "**75% of the first model's" in card
    assert "makers of [acme/moe]" in card
    reap_hub.verify("out")
    hub.repos["acme/moe"].private = True
    again = reap_hub.prune("me/twice", "again", Recipe(keep=4, **texts))
    assert not any(b"acme" in content for content in again.card.values())
