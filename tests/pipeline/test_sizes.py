"""Several sizes and criteria from one calibration."""

from pathlib import Path

import pytest

import reap_hub
from reap_hub import Recipe
from reap_hub.commands import publish as job
from reap_hub.errors import DataError, OptionError, TargetError
from reap_hub.publishing.folder import FolderDestination
from reap_hub.publishing.hub import HubDestination
from reap_hub.report.results import Generated, GenerationRun
from tests import oracle
from tests.pipeline.test_resume import cut_off

WEIGHTS = "/cdn/"


def test_sizes_of_one_pass_equal_separate_runs(hub, tiny, tmp_path, texts):
    hub.seed("acme/moe", source := tiny("mixtral"))
    first = reap_hub.prune("acme/moe", tmp_path / "moe-{ratio}", Recipe(ratio="0.25,50%", **texts))
    assert hub.served(WEIGHTS) == sum(f.stat().st_size for f in source.glob("*.safetensors"))
    for result, ratio, other in ((first, 0.25, "moe-0.5"), (*first.siblings, 0.5, "moe-0.25")):
        alone = reap_hub.prune(source, tmp_path / f"alone-{ratio}", Recipe(ratio=ratio, **texts))
        oracle.assert_same_weights(tmp_path / f"moe-{ratio}", alone.location)
        assert result.report.evaluation == alone.report.evaluation
        assert result.report.recipe.ratio == (ratio,)
        assert other in (tmp_path / f"moe-{ratio}/README.md").read_text()


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_run_cut_off_between_two_publications_resumes(
    on_hub, hub, tiny, tmp_path, texts, monkeypatch
):
    hub.seed("acme/moe", tiny("mixtral"))
    run, target = (reap_hub.push, "me") if on_hub else (reap_hub.prune, tmp_path)
    arguments = ("acme/moe", f"{target}/moe-{{ratio}}", Recipe(ratio="0.25,0.5", **texts))
    describe = job.review_description

    def fail_on_the_second(report, passed):
        if report.recipe.ratio == (0.5,):
            raise KeyboardInterrupt
        return describe(report, passed)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(job, "review_description", fail_on_the_second)
        run(*arguments)
    reap_hub.verify(f"{target}/moe-0.25")
    monkeypatch.setattr("reap_hub.streaming.runner.PausedForward", None)
    run(*arguments)
    for ratio in (0.25, 0.5):
        reap_hub.verify(f"{target}/moe-{ratio}")
    with pytest.raises(TargetError, match="--overwrite"):
        run(*arguments)


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_run_cut_off_between_two_clean_ups_resumes(
    on_hub, hub, tiny, tmp_path, texts, monkeypatch
):
    run, target = (reap_hub.push, "me") if on_hub else (reap_hub.prune, tmp_path)
    arguments = (tiny("mixtral"), f"{target}/moe-{{ratio}}", Recipe(ratio="0.25,0.5,0.75", **texts))
    kind = HubDestination if on_hub else FolderDestination
    clean_up = kind.clean_up

    def fail_on_the_second(destination, key):
        if destination.name.endswith("0.5"):
            raise KeyboardInterrupt
        clean_up(destination, key)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(kind, "clean_up", fail_on_the_second)
        run(*arguments)
    monkeypatch.setattr("reap_hub.streaming.runner.PausedForward", None)
    first = run(*arguments)
    for result, ratio in zip((first, *first.siblings), (0.25, 0.5, 0.75), strict=True):
        assert reap_hub.verify(f"{target}/moe-{ratio}", source=tiny("mixtral")) == result.report
        assert result.location.endswith(f"moe-{ratio}")
    assert [len(repo.refs) for repo in hub.repos.values()] == [1] * 3 * on_hub
    assert not list(tmp_path.glob("*/.reap-staging"))


def test_benchmark_measures_each_model_once_and_retries_failures(
    tiny, tmp_path, texts, monkeypatch
):
    folders, run = (
        [],
        GenerationRun(
            load_seconds=1,
            peak_memory_bytes=1,
            tokens_per_second=1,
            outputs=(Generated(text="", stopped=True, looped=False),) * 8,
        ),
    )

    def measure(job):
        folders.append(job.folder)
        if len(folders) == 1:
            raise OSError
        return run

    monkeypatch.setattr("reap_hub.evaluation.generation._run", measure)
    recipe = Recipe(ratio="0.25,0.5", benchmark=True, **texts)
    cut_off(reap_hub.prune, tiny("mixtral"), tmp_path / "moe-{ratio}", recipe, at="publishing")
    first = reap_hub.prune(tiny("mixtral"), tmp_path / "moe-{ratio}", recipe)
    assert len(folders) == 4 and folders[3] == folders[0] and folders.count(tiny("mixtral")) == 1
    assert [r.report.generation.not_measured for r in (first, *first.siblings)] == [{}, {}]


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "deepseek_v4"])
def test_scores_read_only_kept_bytes_and_run_no_model(
    family, hub, tiny, tmp_path, texts, monkeypatch
):
    hub.seed("acme/moe", tiny(family))
    reap_hub.push("acme/moe", "me/first", Recipe(**texts))
    direct = reap_hub.prune("acme/moe", tmp_path / "direct", Recipe(ratio=0.5, **texts))
    hub.log.clear()
    monkeypatch.setattr("reap_hub.streaming.runner.PausedForward", None)
    recipe = Recipe(ratio=0.5, scores="me/first", no_eval=True)
    report = reap_hub.prune("acme/moe", tmp_path / "out", recipe).report
    oracle.assert_same_weights(tmp_path / "out", direct.location)
    assert (report.layers, report.calibration) == (direct.report.layers, direct.report.calibration)
    assert report.pruned.bytes < hub.served(WEIGHTS) < 1.03 * report.pruned.bytes


def test_compare_gives_what_scores_then_write(tiny, tmp_path, texts):
    source = tiny("mixtral")
    first = reap_hub.prune(source, tmp_path / "first", Recipe(compare=True, **texts))
    assert set(first.report.comparison) == {"energy", "frequency", "norm", "random"}
    assert b"Other criteria" in first.card["README.md"]
    for criterion, evaluation in first.report.comparison.items():
        recipe = Recipe(
            criterion=criterion, scores=str(tmp_path / "first/reap_report.json"), **texts
        )
        report = reap_hub.prune(source, tmp_path / criterion, recipe).report
        assert report.evaluation == evaluation
    assert first.report.comparison["random"] != first.report.evaluation


def test_scores_of_other_weights_are_refused(hub, mixtral, tmp_path, texts):
    hub.seed("acme/moe", mixtral)
    for source in (mixtral, "acme/moe"):
        reap_hub.prune(source, tmp_path / type(source).__name__, Recipe(**texts))
    oracle.save(mixtral, {name: 2 * t for name, t in oracle.tensors(mixtral).items()})
    hub.seed("acme/tuned", mixtral)
    for source in (mixtral, "acme/tuned"):
        scores = str(tmp_path / type(source).__name__)
        with pytest.raises(OptionError, match="--scores was measured on"):
            reap_hub.prune(
                source, tmp_path / "out", Recipe(scores=scores, revision=None, no_eval=True)
            )


def test_scores_never_evaluate_on_their_calibration_rows(tiny, tmp_path, texts):
    source, first = tiny("mixtral"), tmp_path / "first"
    reap_hub.prune(source, first, Recipe(calibration=texts["calibration"], no_eval=True))
    recipe = Recipe(scores=str(first), calibration=texts["calibration"])
    with pytest.raises(DataError, match="cannot be evaluated on"):
        reap_hub.prune(source, tmp_path / "out", recipe)
    with pytest.raises(OptionError, match="--max-length must be as in the report"):
        reap_hub.prune(source, tmp_path / "out", recipe.replace(max_length=20))
    mixed = tmp_path / "mixed.jsonl"
    mixed.write_text(Path(texts["calibration"]).read_text() + Path(texts["eval_data"]).read_text())
    report = reap_hub.prune(source, tmp_path / "out", recipe.replace(eval_data=mixed)).report
    assert report.evaluation.overall.rows == 4


def test_the_recipe_of_a_rescored_model_reproduces_it(tiny, tmp_path, texts, monkeypatch):
    first = reap_hub.prune(tiny("mixtral"), tmp_path / "first", Recipe(**texts))
    recipe = Recipe(scores=first.location, criterion="random", seed=7, no_eval=True)
    report = reap_hub.prune(tiny("mixtral"), tmp_path / "second", recipe).report
    monkeypatch.chdir(tmp_path / "second")
    again = reap_hub.prune(
        tiny("mixtral"), tmp_path / "third", Recipe.load(Path("reap_recipe.yaml"))
    )
    assert (again.report.layers, report.recipe.scores) == (report.layers, "reap_report.json")
