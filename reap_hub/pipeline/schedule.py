"""Which groups of weights the pass still needs, and which comes next."""

from collections.abc import Iterator, Sequence

from reap_hub.architecture.layout import WeightGroup
from reap_hub.architecture.meta_model import HEAD
from reap_hub.checkpoint.reader import Tensors
from reap_hub.errors import ModelError
from reap_hub.pipeline.original import Original
from reap_hub.pipeline.prefetcher import ReadRequest, WeightPrefetcher
from reap_hub.pipeline.resume_state import ResumeState
from reap_hub.pipeline.variant import Variant
from reap_hub.planning.pruning_plan import PruningPlan
from reap_hub.progress import Progress, Step


def read_requests(
    plan: PruningPlan,
    resume_state: ResumeState,
    original: Original,
    variants: Sequence[Variant],
    num_finished: int,
) -> list[ReadRequest]:
    """The runners are past the first `num_finished` groups, and the very first is written."""
    requests = []
    written = [variant for variant in variants if variant.spec.written]
    for index, group in list(enumerate(plan.layout.groups))[bool(num_finished) :]:
        runs = index >= num_finished and any(
            r.passes(group.part) for r in original.runners.values()
        )
        if runs or (variants and resume_state.unscored([group])):
            requests.append(ReadRequest(group))
        elif written and group.name in resume_state.unwritten:
            layer = resume_state.statistics.get(group.name)
            kept = {e for variant in written if layer for e in variant.select(layer).kept}
            requests.append(ReadRequest(group, kept))
    return requests


def visits(
    plan: PruningPlan,
    requests: Sequence[ReadRequest],
    original: Original,
    prefetcher: WeightPrefetcher,
    progress: Progress,
) -> Iterator[tuple[WeightGroup, Tensors]]:
    """The requests in turn. After each, a looped model may ask for layers that it has passed."""
    layout = plan.layout
    passed: dict[str | None, WeightGroup] = {}
    done, total = 0, sum(layout.num_bytes(request.group) for request in requests)
    reads = prefetcher.read(requests)
    for request in requests:
        progress(Step(request.group.name, done, total))
        yield next(reads)
        done += layout.num_bytes(request.group)
        passed[request.group.part] = request.group
        while group := _awaited_layer(original, passed):
            if not plan.model.looped:
                raise ModelError(
                    f"{plan.model.model_type} runs {group.name} out of order or more than once, "
                    "which reap-hub knows only of some model types. It cannot be pruned yet."
                )
            yield from prefetcher.read([ReadRequest(group)])
    next(reads, None)


def _awaited_layer(original: Original, passed: dict[str | None, WeightGroup]) -> WeightGroup | None:
    parts = (runner.waiting_for for runner in original.runners.values())
    return next(
        (passed[part] for part in parts if part in passed and part not in (None, HEAD)), None
    )
