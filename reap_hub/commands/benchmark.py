"""`--benchmark` for staged models: the one step that fetches each model whole."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from reap_hub.checkpoint.side_files import sort_side_files
from reap_hub.checkpoint.source import FolderSource
from reap_hub.evaluation.generation import ModelFiles, benchmark_generation
from reap_hub.pipeline.outputs import Output
from reap_hub.planning.pruning_plan import PruningPlan
from reap_hub.planning.resources import work_dir
from reap_hub.report.report import ModelSize


def loaded_bytes(plan: PruningPlan, size: ModelSize) -> int:
    """Without a GPU's kernels, transformers expands quantised weights as it loads them."""
    expands = plan.model.quantisation and plan.device.is_host
    return 2 * size.total_parameters if expands else size.bytes


def add_benchmarks(plan: PruningPlan, outputs: list[Output]) -> None:
    is_local = isinstance(plan.checkpoint.source, FolderSource)
    original = ModelFiles(
        loaded_bytes(plan, plan.original),
        0 if is_local else plan.original.bytes,
        partial(_whole_source, plan),
    )
    for output in outputs:
        if output.report.generation:
            continue
        pruned = ModelFiles(
            loaded_bytes(plan, output.size.figures),
            output.size.figures.bytes if output.report.on_hub else 0,
            partial(output.destination.download, list(output.files)),
        )
        generation = benchmark_generation(
            original,
            pruned,
            device=str(plan.device.torch),
            auto_class=output.report.source.auto_class,
            trust_remote_code=plan.recipe.trust_remote_code,
            work_dir=work_dir(plan.recipe),
        )
        output.report = output.report.model_copy(update={"generation": generation})


@contextmanager
def _whole_source(plan: PruningPlan) -> Iterator[Path]:
    source = plan.checkpoint.source
    if isinstance(source, FolderSource):
        yield source.folder
        return
    files = source.files.keys() - sort_side_files(plan.checkpoint).omitted
    work_dir(plan.recipe).mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=work_dir(plan.recipe)) as folder:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda file: source.copy(file, Path(folder, file)), files))
        yield Path(folder)
