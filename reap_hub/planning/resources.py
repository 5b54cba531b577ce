"""The memory and disk that a run needs, and what the machine has."""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import psutil
import torch

from reap_hub.architecture.cuts import Stacked
from reap_hub.architecture.layout import WeightGroup
from reap_hub.architecture.meta_model import INPUTS
from reap_hub.card.formatting import size
from reap_hub.checkpoint.memory import free_memory
from reap_hub.errors import ResourceError
from reap_hub.evaluation.scoring import chunk_rows
from reap_hub.paths import user_path
from reap_hub.planning.pruning_plan import PruningPlan
from reap_hub.pruning.recording import MAX_TOKENS as REPAIR_TOKENS
from reap_hub.recipe import Recipe

LIBRARY_BYTES = {"cpu": 520_000_000, "cuda": 2_000_000_000}
"""Python with torch, transformers and a tokenizer."""
HELD_STATES = 2.1
"""A paused batch holds its embeddings, its hidden state and a little padding."""
PINNED_ROUNDING = 1.5
"""torch rounds pinned memory up to a power of two."""
UPLOAD_SHARDS = 3


@dataclass(frozen=True)
class MemoryEstimate:
    working_bytes: int
    """Host memory without the waiting activations."""
    activation_bytes: int
    device_bytes: int
    """GPU memory, or 0."""
    limit_bytes: int
    """The host memory that the run may use."""

    @property
    def activation_budget(self) -> int:
        return max(0, self.limit_bytes - self.working_bytes)

    @property
    def memory_bytes(self) -> int:
        return self.working_bytes + min(self.activation_bytes, self.activation_budget)

    @property
    def spilled_bytes(self) -> int:
        return max(0, self.activation_bytes - self.activation_budget)


def estimate(plan: PruningPlan, calibration_tokens: int, eval_tokens: int) -> MemoryEstimate:
    layout, device, recipe, ranks = (
        plan.layout,
        plan.device,
        plan.recipe,
        plan.ranks,
    )
    config, itemsize = plan.text_config, plan.model.dtype.itemsize
    streams = getattr(config, "hc_mult", None) or getattr(config, "hc_count", None) or 1
    state_bytes = config.hidden_size * itemsize * streams
    num_pruned = len(plan.sizes) * len(plan.criteria)
    tokens = calibration_tokens + eval_tokens * (1 + num_pruned)
    if recipe.repair:
        # Its runners, and a record of one layer: six states per token, one of them in float32.
        tokens += min(calibration_tokens, REPAIR_TOKENS) * (num_pruned + 4)
    inputs, *others = layout.groups
    assert inputs.name == INPUTS
    largest = max(others, key=layout.num_bytes)
    stored = layout.num_bytes(largest)
    sliced = sum(
        plan.checkpoint.tensors[name].num_bytes * each.keep // layout.num_experts
        for name in largest.tensors
        if isinstance(layout.cuts.get(name), Stacked)
        for each in plan.sizes
    )
    host = (
        layout.num_bytes(inputs) * bool(eval_tokens) + (4 if recipe.repair else 2) * stored + sliced
    )
    # The experts' outputs for one batch, and the layer's float32 temporaries with their gaps.
    batch = min(max(calibration_tokens, eval_tokens), max(device.batch_tokens, plan.max_length))
    slots = min(batch, device.batch_tokens) * plan.model.routing.top_k
    computing = slots * state_bytes * (4 if device.grouped else 1) + batch * config.hidden_size * 90
    computing += max(_converted_bytes(plan, group) for group in others) if tokens else 0
    computing += _converted_bytes(plan, inputs) if tokens else 0
    if plan.model.meta_model.model.config._attn_implementation == "eager":
        computing += (
            3
            * getattr(config, "num_attention_heads", 0)
            * min(batch, plan.max_length)
            * batch
            * itemsize
        )
    if eval_tokens:
        computing += 14 * config.vocab_size * chunk_rows(device.torch, config.vocab_size)
        # Each pruned model converts its own embeddings and head.
        computing += 2 * num_pruned * _converted_bytes(plan, inputs)
    on_device = layout.num_bytes(inputs) * (1 + num_pruned * bool(eval_tokens)) + stored
    held = HELD_STATES * (1 if device.is_host else PINNED_ROUNDING)
    return MemoryEstimate(
        working_bytes=LIBRARY_BYTES[device.torch.type] + host + computing * device.is_host,
        activation_bytes=round(held * state_bytes * tokens / ranks.size),
        device_bytes=0 if device.is_host else on_device + computing,
        limit_bytes=recipe.max_memory or _usable_memory() // ranks.local_size,
    )


def _converted_bytes(plan: PruningPlan, group: WeightGroup) -> int:
    """Of the weights that cannot be used as they are stored."""
    meta_model, device = plan.model.meta_model, plan.device
    if group.part is None:
        return 0
    part, widened = meta_model.parts[group.part], meta_model.dtype != plan.model.stored_dtype
    sums: Counter[bool] = Counter()
    for conversion in part.conversions:
        for weight in (meta_model.weights[name] for name in conversion.sources):
            if weight.quantised or widened or (conversion.converter and not conversion.stacks):
                sums[part.is_expert_matrix(conversion)] += torch.Size(weight.shape).numel()
    experts, rest = (sums[key] * meta_model.dtype.itemsize for key in (True, False))
    block = min(experts, max(device.block_bytes, experts // meta_model.num_experts))
    return rest + min(experts, device.cache_bytes) + 3 * block


def _usable_memory() -> int:
    """The estimates are not exact, and the system needs some too."""
    own: int = psutil.Process().memory_info().rss
    return own + free_memory() * 9 // 10


def work_dir(recipe: Recipe) -> Path:
    return user_path(recipe.work_dir or platformdirs.user_cache_path("reap-hub"))


def upload_bytes(plan: PruningPlan) -> int:
    """The shards that are on the local disk at one time while pushing."""
    sizes = [[shard.num_bytes for shard in plan.shards(each, {})] for each in plan.sizes]
    return sum(min(sum(shards), UPLOAD_SHARDS * max(shards)) for shards in sizes)


def memory_shortage(plan: PruningPlan, estimate: MemoryEstimate) -> str | None:
    """Why the run does not fit, if it does not."""
    if estimate.working_bytes > estimate.limit_bytes:
        given = plan.recipe.max_memory
        return (
            f"This run needs {size(estimate.working_bytes)} of memory for two layers and one "
            f"batch, but {size(estimate.limit_bytes)} is "
            f"{'allowed by --max-memory' if given else 'free'}. "
            "Give it more, or lower --batch-tokens."
        )
    if estimate.device_bytes:
        total = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        if estimate.device_bytes > total:
            return (
                f"This run needs {size(estimate.device_bytes)} of GPU memory, but "
                f"{plan.device.name} has {size(total)} free. "
                "Use a larger GPU, or lower --batch-tokens."
            )
    return None


def check_disk(wanted: list[tuple[Path, int]]) -> int:
    """Folders on one file system share its free space. Gives what is left beside the last one."""
    totals: Counter[int] = Counter()
    for folder, num_bytes in wanted:
        place = next(
            path for path in (folder.absolute(), *folder.absolute().parents) if path.exists()
        )
        totals[system := place.stat().st_dev] += num_bytes
        if totals[system] > (free := shutil.disk_usage(place).free):
            raise ResourceError(
                f"This run needs {size(totals[system])} on the disk of {folder.name}, but "
                f"{size(free)} is free. Make room, or choose another folder or --work-dir."
            )
    return free - totals[system]
