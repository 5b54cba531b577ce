"""Small reports with invented figures."""

from reap_hub.recipe import Recipe
from reap_hub.report.data import DataUse
from reap_hub.report.layers import ExpertStatistics, LayerReport
from reap_hub.report.report import ModelSize, Report, SourceModel
from reap_hub.report.results import (
    Evaluation,
    Generated,
    GenerationBenchmark,
    GenerationRun,
    Quality,
    TaskResult,
)

COMMIT = "c" * 40
ORIGINAL = ModelSize(
    experts=4, total_parameters=30_532_000_000, active_parameters=3_353_000_000, bytes=8 * 10**9
)
PRUNED = ModelSize(
    experts=3, total_parameters=23_280_000_000, active_parameters=3_350_000_000, bytes=6 * 10**9
)


def quality(name, increase):
    return Quality(
        name=name,
        rows=8,
        tokens=1000,
        original_perplexity=100,
        pruned_perplexity=100 + increase,
        increase_interval=(increase - 1, increase + 1),
        kl_divergence=0.025,
        top1_agreement=0.875,
    )


def evaluation(overall, **sources):
    qualities = tuple(quality(*source) for source in sources.items())
    return Evaluation(overall=quality("overall", overall), sources=qualities)


def layer(name="model.layers.0", tokens=(100, 0, 31, 69), **fields):
    sums = (1.0,) * len(tokens)
    statistics = ExpertStatistics(
        tokens=tokens, weighted_norm=sums, energy=sums, norm=sums, max_norm=sums
    )
    defaults = {"statistics": (statistics,), "scores": (3, 0, 1, 2), "kept": (0, 2, 3)}
    return LayerReport(name=name, **defaults | fields)


def task(name="arc_easy", metric="acc", original=0.8, pruned=0.6):
    return TaskResult(
        task=name,
        metric=metric,
        rows=100,
        original=original,
        pruned=pruned,
        original_stderr=0.04,
        pruned_stderr=0.05,
    )


def generation(text="Blue.", **fields):
    run = GenerationRun(
        load_seconds=2,
        peak_memory_bytes=10**9,
        tokens_per_second=10,
        outputs=(Generated(text=text, stopped=False, looped=True),),
    )
    defaults = {"original": run, "pruned": run, "prompts": ("Sky?",)}
    return GenerationBenchmark(
        hardware="a CPU", max_new_tokens=9, timed_tokens=4, timed_runs=3, **defaults | fields
    )


def source(**fields):
    defaults = {
        "name": "lab/Tiny-30B-A3B",
        "commit": COMMIT,
        "model_type": "mixtral",
        "auto_class": "AutoModelForCausalLM",
        "dtype": "bfloat16",
        "metadata": {"license": "mit", "extra_gated_prompt": "Agree?\n---\nYes."},
    }
    return SourceModel(**defaults | fields)


def report(**fields):
    defaults = {
        "recipe": Recipe(source="lab/Tiny-30B-A3B", revision=COMMIT, ratio=0.25),
        "source": source(),
        "target": "me/Tiny-REAP",
        "on_hub": True,
        "versions": {"reap-hub": "0.1.0"},
        "device": "cpu",
        "original": ORIGINAL,
        "pruned": PRUNED,
        "experts_per_token": 2,
        "calibration": (DataUse(name="lab/text(train)", revision=COMMIT, rows=4, tokens=100),),
        "layers": (layer(),),
        "evaluation": evaluation(4, code=2, korean=12),
    }
    return Report(**defaults | fields)
