"""A file's blocks as integer codes, scales and minimums: weight = code x scale + minimum."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid.formats.gguf_header import BLOCKS
from hybrid.kernels import arithmetic as spec
from hybrid.kernels.arithmetic import BLOCK
from hybrid.kernels.reference.maths import number, power_of_two


class Decoded(NamedTuple):
    codes: Tensor  # [rows, blocks, groups, 32 / groups]
    scales: Tensor  # [rows, blocks, groups]
    minimums: Tensor | None = None


def round_blocks(x: Tensor, peak_code: int) -> tuple[Tensor, Tensor]:
    """[rows, width] -> whole-numbered codes [rows, blocks, 32] and their scales [rows, blocks]."""
    blocks = torch.nn.functional.pad(x, (0, -x.shape[1] % BLOCK)).reshape(len(x), -1, BLOCK)
    peak = blocks.abs().amax(-1).clamp(min=spec.TINY)
    return (blocks * (number(peak_code, x) / peak)[..., None]).round(), peak / number(peak_code, x)


def _half(b: Tensor, offset: int) -> Tensor:
    return b[:, offset : offset + 2].contiguous().view(torch.float16).float()


def _fields(b: Tensor, bits: int, run: int) -> Tensor:
    """Bit fields as int8. Each `run` bytes give all their lowest fields first, then the next, and so on."""
    runs = b.reshape(len(b), -1, run)
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.cat(fields, dim=-1).reshape(len(b), -1).view(torch.int8)


def _levels(table: tuple[int, ...], b: Tensor) -> Tensor:
    return torch.tensor(table, dtype=torch.int8, device=b.device)[_fields(b, 4, 16).int()]


def _five_bits(b: Tensor) -> Tensor:
    return _fields(b[:, 4:], 4, 16) | _fields(b[:, :4], 1, 1) << 4


def _mxfp4(b: Tensor) -> Decoded:
    e = b[:, :1].int()
    halved = torch.where(e < 2, ((e + 1) << 21).view(torch.float32), power_of_two(e - 128))
    return Decoded(_levels(spec.FP4_LEVELS, b[:, 1:]), halved)


def _iq4_xs(b: Tensor) -> Decoded:
    scales = (_fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4) - 32
    return Decoded(_levels(spec.IQ4_LEVELS, b[:, 8:]), _half(b, 0) * scales)


def _q3_k(b: Tensor) -> Decoded:
    scales = (_fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4) - 32
    return Decoded((_fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2) - 4, _half(b, 108) * scales)


def _six_bit_scales(b: Tensor, codes: Tensor) -> Decoded:
    first, second, third = b[:, 4:16].chunk(3, dim=1)
    scales = torch.cat([first & 63, third & 15 | first >> 6 << 4], dim=1)
    minimums = torch.cat([second & 63, third >> 4 | second >> 6 << 4], dim=1)
    return Decoded(codes, _half(b, 0) * scales, -_half(b, 2) * minimums)


def _q6_k(b: Tensor) -> Decoded:
    codes = (_fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4) - 32
    return Decoded(codes, _half(b, 208) * b[:, 192:208].view(torch.int8))


_DECODERS: dict[str, Callable[[Tensor], Decoded]] = {
    "Q8_0": lambda b: Decoded(b[:, 2:].view(torch.int8), _half(b, 0)),
    "Q4_0": lambda b: Decoded(_fields(b[:, 2:], 4, 16) - 8, _half(b, 0)),
    "Q4_1": lambda b: Decoded(_fields(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2)),
    "Q5_0": lambda b: Decoded(_five_bits(b[:, 2:]) - 16, _half(b, 0)),
    "Q5_1": lambda b: Decoded(_five_bits(b[:, 4:]), _half(b, 0), _half(b, 2)),
    "IQ4_NL": lambda b: Decoded(_levels(spec.IQ4_LEVELS, b[:, 2:]), _half(b, 0)),
    "MXFP4": _mxfp4,
    "IQ4_XS": _iq4_xs,
    "Q2_K": lambda b: Decoded(
        _fields(b[:, 16:80], 2, 32), _half(b, 80) * (b[:, :16] & 15), -_half(b, 82) * (b[:, :16] >> 4)
    ),
    "Q3_K": _q3_k,
    "Q4_K": lambda b: _six_bit_scales(b, _fields(b[:, 16:], 4, 32)),
    "Q5_K": lambda b: _six_bit_scales(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4),
    "Q6_K": _q6_k,
}
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def decode(raw: Tensor, file_type: str) -> Decoded:
    """uint8 [rows, bytes] of a float type or one that has kernels."""
    if file_type in _FLOATS:
        codes, scales = round_blocks(raw.contiguous().view(_FLOATS[file_type]).float(), spec.WIDE_PEAK)
        return Decoded(codes[:, :, None], scales[:, :, None])
    values, size = BLOCKS[file_type]
    codes, scales, minimums = _DECODERS[file_type](raw.reshape(-1, size))
    groups = scales.shape[1] * BLOCK // values
    shape = (len(raw), -1, groups)
    return Decoded(
        codes.reshape(*shape, BLOCK // groups),
        scales.reshape(shape),
        None if minimums is None else minimums.reshape(shape),
    )
