"""Turn float32 weights into the bytes of a GGUF type.

Only IEEE operations in a fixed order are used, so the bytes are the same on every machine.
"""

import gguf
import numpy as np
from numba import njit

from hybrid.errors import HybridError
from hybrid.formats.gguf_header import BLOCKS

_F16_MAX = 65504.0
_TINY = np.float32(1e-25)  # a scale this small is zero as f16, and its inverse could overflow
_Q6_CANDIDATES = 16
_Q6_LARGEST_SCALE = 118  # of 127, so that a block's largest group has candidates above it too


def check_range(values: np.ndarray, type_name: str, name: str) -> None:
    """Refuse values that the type cannot hold, rather than store infinities or hide a NaN in integers."""
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    if not np.isfinite(largest):
        raise HybridError(f"{name} holds a NaN or an infinity. The weights are damaged: fetch or make them again.")
    if largest > {"F32": np.inf, "BF16": 3.38e38}.get(type_name, _F16_MAX):
        raise HybridError(f"{name} holds the value {largest:.3g}, which is too large for {type_name}. Use F32.")


def encode(values: np.ndarray, type_name: str, name: str = "the array") -> np.ndarray:
    """float32 [..., width] -> uint8 [..., row_bytes]. `name` is for messages. Releases the GIL."""
    values = np.ascontiguousarray(values, np.float32)
    block_values, block_bytes = BLOCKS[type_name]
    if values.shape[-1] % block_values:
        raise ValueError(f"{name} is {values.shape[-1]} wide, which is not whole {type_name} blocks")
    check_range(values, type_name, name)
    shape = (*values.shape[:-1], values.shape[-1] // block_values * block_bytes)
    if not values.size:
        return np.empty(shape, np.uint8)
    flat = values.reshape(-1).view()
    flat.flags.writeable = False  # else Numba compiles twice: for arrays that can be written, and for the others
    return _encode_flat(flat, type_name).view(np.uint8).reshape(shape)


def _encode_flat(values: np.ndarray, type_name: str) -> np.ndarray:
    if type_name == "F32":
        return values.copy()
    if type_name == "F16":
        return values.astype("<f2")
    if type_name == "BF16":
        bits = values.view(np.uint32)
        return ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype("<u2")  # to nearest, ties to even
    block_values, block_bytes = BLOCKS[type_name]
    if type_name in ("Q4_1", "Q5_0", "Q5_1"):
        values = np.where(np.abs(values) < _TINY, np.float32(0), values)
        return gguf.quantize(values.reshape(-1, block_values), gguf.GGMLQuantizationType[type_name])
    if type_name == "Q6_K":
        return _q6_k(values)
    blocks = np.empty((len(values) // block_values, block_bytes), np.uint8)
    scales = np.empty(len(blocks), np.float32)
    {"Q8_0": _q8_0, "Q4_0": _q4_0}[type_name](values, values.view(np.int32), scales, blocks)
    blocks.view("<f2")[:, 0] = scales  # Numba has no f16
    return blocks


@njit(inline="always")
def _largest_magnitude(bits: np.ndarray, start: int) -> np.float32:
    """Of 32 floats, compared as integers: unlike a maximum of floats, that vectorises with no fastmath."""
    largest = np.int32(0)
    for i in range(32):
        largest = max(largest, np.int32(bits[np.uint64(start + i)] & 0x7FFFFFFF))
    return np.int32(largest).view(np.float32)


@njit(nogil=True, error_model="numpy")
def _q8_0(values: np.ndarray, bits: np.ndarray, scales: np.ndarray, blocks: np.ndarray) -> None:
    almost_half = np.float32(0.49999997)  # adding it and truncating rounds ties, and only ties, away from zero
    for block in range(len(scales)):
        scale = scales[block] = _largest_magnitude(bits, 32 * block) / np.float32(127)
        inverse = np.float32(1) / scale if scale > _TINY else np.float32(0)
        for i in range(32):
            scaled = values[np.uint64(32 * block + i)] * inverse
            blocks[block, 2 + i] = np.int32(scaled + np.copysign(almost_half, scaled))


@njit(nogil=True, error_model="numpy")
def _q4_0(values: np.ndarray, bits: np.ndarray, scales: np.ndarray, blocks: np.ndarray) -> None:
    for block in range(len(scales)):
        largest = _largest_magnitude(bits, 32 * block)
        first = 32 * block
        while abs(values[first]) != largest:
            first += 1
        scale = scales[block] = values[first] / np.float32(-8)  # the extreme gets the code that has no opposite
        inverse = np.float32(1) / scale if abs(scale) > _TINY else np.float32(0)
        for i in range(16):
            low = np.int32(values[np.uint64(32 * block + i)] * inverse + np.float32(8.5))
            high = np.int32(values[np.uint64(32 * block + 16 + i)] * inverse + np.float32(8.5))
            blocks[block, 2 + i] = np.minimum(low, 15) | np.minimum(high, 15) << 4


def _q6_k(values: np.ndarray) -> np.ndarray:
    """Each group of 16 tries the integer scales near the one that just fits it, and keeps the least squared error.

    The candidates are scales that the format can store, so nothing is lost by rounding the winner afterwards.
    """
    columns = np.ascontiguousarray(values.reshape(-1, 16).T)  # [16, groups], so that vectors run across groups
    highest, lowest = columns.max(axis=0), columns.min(axis=0)
    step_to_fit = np.abs(np.maximum(highest, -lowest)) / np.float32(32)
    wanted = step_to_fit.reshape(-1, 16).max(axis=1) / np.float32(_Q6_LARGEST_SCALE)
    units = wanted.astype("<f2")
    units = (units.view("<u2") + (units < wanted)).view("<f2")  # rounded up, since it is often subnormal and coarse
    signs = np.where(highest > -lowest, np.float32(-1), np.float32(1))  # the extreme gets the code -32
    group_units = np.maximum(units.astype(np.float32), _TINY).repeat(16)
    scales = np.clip(np.floor(step_to_fit / group_units) - 2, 1, 128 - _Q6_CANDIDATES)
    _best_q6_scales(columns, signs * group_units, scales)
    scales *= signs
    codes = np.clip(np.rint(values.reshape(-1, 16) / (scales * group_units)[:, None]), -32, 31) + 32
    # Each half of a block is four runs of 32 codes. Runs share bytes: two their low nibbles, all four their top bits.
    runs = codes.astype(np.uint8).reshape(-1, 2, 4, 32)
    low = runs[:, :, :2] & 15 | runs[:, :, 2:] << 4
    top = runs >> 4
    high = top[:, :, 0] | top[:, :, 1] << 2 | top[:, :, 2] << 4 | top[:, :, 3] << 6
    fields = (low, high, scales.astype(np.int8), units)
    return np.concatenate([field.view(np.uint8).reshape(len(units), -1) for field in fields], axis=1)


@njit(nogil=True, error_model="numpy")
def _best_q6_scales(columns: np.ndarray, units: np.ndarray, scales: np.ndarray) -> None:
    """Replace each group's first candidate in `scales` by its best one."""
    first = scales.copy()
    least = np.full_like(scales, np.inf)
    steps, inverses, errors = np.empty_like(scales), np.empty_like(scales), np.empty_like(scales)
    rounder = np.float32(1.5 * 2**23)  # adding and subtracting it rounds to an integer
    for candidate in range(_Q6_CANDIDATES):
        for g in range(len(scales)):
            steps[g] = units[g] * (first[g] + np.float32(candidate))
            inverses[g] = np.float32(1) / steps[g]
            errors[g] = 0
        for i in range(16):
            for g in range(len(scales)):
                code = min(max(columns[i, g] * inverses[g], np.float32(-32)), np.float32(31)) + rounder - rounder
                miss = columns[i, g] - steps[g] * code
                errors[g] += miss * miss
        for g in range(len(scales)):
            scales[g] = first[g] + np.float32(candidate) if errors[g] < least[g] else scales[g]
            least[g] = min(errors[g], least[g])
