"""Whether the dtypes and shapes of a weight's tensors are those that a scheme would store."""

import functools
import math
from dataclasses import dataclass

from reap_hub.checkpoint.tensors import DTYPES, TensorInfo
from reap_hub.quantisation.config import WHOLE, Scheme
from reap_hub.quantisation.decoding import Decoder, Packing, Role, grid_shape

FP8_DTYPES = frozenset({"F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ"})
_FLOAT_DTYPES = FP8_DTYPES | {"F16", "BF16", "F32", "F8_E8M0"}
_FP4_PACKINGS = dict.fromkeys(("U8", "I8", "F4"), Packing.FP4)
_PACKINGS = {
    "FP8": dict.fromkeys(FP8_DTYPES, Packing.NONE),
    "INT8": {"I8": Packing.NONE, "I32": Packing.INT8},
    "INT4": {"I8": Packing.NONE, "I32": Packing.INT4},
    "MXFP4": _FP4_PACKINGS,
    "NVFP4": _FP4_PACKINGS,
}

Parts = tuple[tuple[Role, str, tuple[int, ...]], ...]
"""The role, dtype and shape of each tensor, data first."""


@dataclass(frozen=True, slots=True)
class StorageLayout:
    shape: tuple[int, ...]
    decoder: Decoder


@functools.cache  # Experts repeat a few layouts many thousand times.
def _fit(
    parts: Parts, number: str, block: tuple[int, int], asymmetric: bool
) -> StorageLayout | None:
    """How to decode the parts under the fields of a `Scheme`, or None if they do not fit it."""
    named = {role: TensorInfo(dtype, shape) for role, dtype, shape in parts}
    data, scale = named[Role.DATA], named[Role.SCALE]
    packing = _PACKINGS[number].get(data.dtype)
    has_global_scale = Role.MULTIPLIER in named or Role.DIVISOR in named
    if (
        packing is None
        or len(data.shape) < 2
        or not data.num_elements
        or has_global_scale != (number == "NVFP4")
        or (asymmetric and Role.ZERO_POINT not in named)
        or not (scale.dtype in _FLOAT_DTYPES or (scale.dtype == "U8" and not has_global_scale))
    ):
        return None

    per_element = DTYPES[data.dtype][0] * packing.per_byte // 8
    stored_transposed = decoded_transposed = False
    experts: tuple[int, ...]
    if len(data.shape) == 4 and number == "MXFP4" and data.shape[:3] == scale.shape:
        # gpt-oss: (experts, outputs, groups, bytes).
        experts, rows, columns = data.shape[:1], data.shape[1], math.prod(data.shape[2:])
        decoded_transposed = True
    elif len(data.shape) == 3 and number == "NVFP4" and data.shape[-1:] == scale.shape[-1:]:
        # ModelOpt keeps the (experts, inputs, outputs) order of Llama 4 and gpt-oss.
        experts, columns, rows = data.shape[:1], data.shape[1], data.shape[2]
        stored_transposed = decoded_transposed = True
    elif len(data.shape) == 2 or (len(data.shape) == 3 and data.dtype != "I32"):
        # Fused integers are left out: their stored shape would hold a stale expert count.
        experts, (rows, columns) = data.shape[:-2], data.shape[-2:]
    else:
        return None
    columns *= per_element

    grid = grid_shape((rows, columns), block)
    scale_shapes = _scale_shapes(experts, grid[::-1] if stored_transposed else grid, block)
    single = _scale_shapes(experts, (1, 1), (WHOLE, WHOLE))
    allowed: dict[Role, set[tuple[int, ...]]] = {
        Role.SCALE: scale_shapes,
        Role.ZERO_POINT: scale_shapes,
        Role.GROUP_INDEX: {(*experts, columns)},
        Role.MULTIPLIER: single | ({(*experts, 2)} if experts and not stored_transposed else set()),
        Role.DIVISOR: single,
    }
    if Role.ZERO_POINT in named and named[Role.ZERO_POINT].dtype == "I32":
        allowed[Role.ZERO_POINT] = {(-(-grid[0] // per_element), grid[1])}
    if any(role in allowed and shape not in allowed[role] for role, _, shape in parts):
        return None
    roles = tuple(role for role, _, _ in parts)
    return StorageLayout(
        (*experts, columns, rows) if decoded_transposed else (*experts, rows, columns),
        Decoder(roles, packing, block, bool(experts), stored_transposed, decoded_transposed),
    )


def fitting(parts: Parts, schemes: tuple[Scheme, ...]) -> list[tuple[Scheme, StorageLayout]]:
    """Each scheme that could have stored these parts, with the layout that they then have."""
    layouts = ((s, _fit(parts, s.number, s.block, s.asymmetric)) for s in schemes)
    return [(scheme, layout) for scheme, layout in layouts if layout]


def _scale_shapes(
    experts: tuple[int, ...], grid: tuple[int, ...], block: tuple[int, int]
) -> set[tuple[int, ...]]:
    """The shapes in which exporters write one value for each block."""
    shapes = {(*experts, *grid), (*experts, grid[0], 1, grid[1], 1)}
    if block[1] == WHOLE:
        shapes.add((*experts, grid[0]))
    if block == (WHOLE, WHOLE):
        shapes |= {experts, (), (1,)}
    return shapes
