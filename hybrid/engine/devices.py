"""What this machine has, and the back ends that run on it."""

import ctypes
import sys
from pathlib import Path

from hybrid.errors import HybridError
from hybrid.kernels.arithmetic import FLOAT_TYPES, PEAK_CODE
from hybrid.kernels.cpu.backend import CpuBackend
from hybrid.kernels.cpu.isa import MAX_THREADS, best_isa, cgroup_folders, default_threads, read_setting
from hybrid.kernels.interface import Backend
from hybrid.model.description import Description
from hybrid.model.options import check_count
from hybrid.model.transformer import Transformer, all_cold
from hybrid.offline.account import cold_bytes
from hybrid.report import log
from hybrid.sizes import format_size
from solver import Placement

_HEADROOM_BYTES = 128 << 20  # for activations and compiled kernels


def why_no_gpu() -> str | None:
    """The driver is asked first, since importing torch takes seconds."""
    try:
        driver, count = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), ctypes.c_int()
    except OSError:
        return "no NVIDIA driver is installed"
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        return "the NVIDIA driver finds no GPU"
    import torch

    return None if torch.cuda.is_available() else f"torch {torch.__version__} cannot use CUDA"


def free_memory(root: Path = Path("/")) -> int | None:
    """Bytes that can be had without swapping, within this process's cgroups. None where the system does not say."""

    def field(path: Path, name: str) -> int | None:
        lines = (line.split() for line in read_setting(path).splitlines())
        return next((int(words[1]) for words in lines if words[:1] == [name]), None)

    kilobytes = field(root / "proc/meminfo", "MemAvailable:")
    limits = [] if kilobytes is None else [kilobytes << 10]
    for folder in cgroup_folders("memory", root):
        limit = (read_setting(folder / "memory.max") or read_setting(folder / "memory.limit_in_bytes")).strip()
        if limit.isdigit():  # cached files are given back when needed, so only anonymous memory counts as used
            limits.append(
                int(limit) - (field(folder / "memory.stat", "anon") or field(folder / "memory.stat", "total_rss") or 0)
            )
    return min(limits, default=None)


def resolve_threads(threads: int | None) -> int:
    if threads is None:
        return default_threads()
    check_count("The number of threads", threads, 1, MAX_THREADS)
    return int(threads)


def load_transformer(
    model: Description,
    threads: int | None,
    placement: Placement | None = None,
    hot: Backend | None = None,
    hot_in_ram: int = 0,
) -> Transformer:
    cold, placement = CpuBackend(best_isa(), resolve_threads(threads)), placement or all_cold(model)
    needed, free = cold_bytes(model, placement) + hot_in_ram + _HEADROOM_BYTES, free_memory()
    if free is not None and needed > free:
        cache = sum(layer.attention.cache_bytes for layer in model.layers)
        raise HybridError(
            f"{model.file.path}: it needs {format_size(needed)} of memory, and {format_size(max(free, 0))} is free. "
            f"Use a smaller type, a larger VRAM budget or a shorter context (the KV cache takes {format_size(cache)})."
        )
    if slow := sorted({m.weight.type for m in model.matrices} - {*PEAK_CODE, *FLOAT_TYPES}):
        log.warning(
            "There are no kernels for %s, so those weights take 17 bits each in memory, and are slower.",
            ", ".join(slow),
        )
    return Transformer(model, placement, cold, hot)
