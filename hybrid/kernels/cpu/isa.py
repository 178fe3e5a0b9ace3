"""Which instructions the kernels may use, and how many threads."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from hybrid.errors import HybridError


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # 32-bit values in a vector
    features: frozenset[str] = frozenset()

    @property
    def x86(self) -> bool:
        return "avx2" in self.features

    @property
    def vnni(self) -> bool:
        return bool(self.features & {"avxvnni", "avx512vnni"})


_AVX2 = frozenset({"avx2", "f16c"})
ISAS = (
    Isa("portable", 8),
    Isa("avx2", 8, _AVX2),
    Isa("avxvnni", 8, _AVX2 | {"avxvnni"}),
    Isa("avx512", 16, _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"}),
)
CAPS = (*(isa.name for isa in ISAS), "amx")  # a CPU with AMX runs the AVX-512 kernels
MAX_THREADS = 512


def cpu_features() -> frozenset[str]:
    """The features that Numba compiles for. LLVM can misname a CPU, so its name is never used."""
    from numba.core import codegen, config

    flags = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return frozenset(flag[1:] for flag in flags.split(",") if flag.startswith("+"))


def best_isa() -> Isa:
    """The best instruction set that this CPU has and `HYBRID_ISA` allows."""
    cap = os.environ.get("HYBRID_ISA", "").strip().lower() or CAPS[-1]
    if cap not in CAPS:
        raise HybridError(f"HYBRID_ISA={cap} is not an instruction set. Use one of {', '.join(CAPS)}.")
    features = cpu_features()
    return [isa for isa in ISAS[: CAPS.index(cap) + 1] if isa.features <= features][-1]


def read_setting(path: Path) -> str:
    """A file of /proc or /sys, or nothing where the system lacks it."""
    try:
        return path.read_text()
    except OSError:
        return ""


def cgroup_folders(controller: str, root: Path = Path("/")) -> list[Path]:
    """This process's control groups (v1 and v2) and their ancestors, any of which may set a limit."""
    mount = root / "sys/fs/cgroup"
    folders = [mount, mount / controller]
    for line in read_setting(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            folders += [mount / (controller if controllers else "") / part for part in (group, *group.parents)]
    return folders


def default_threads(root: Path = Path("/")) -> int:
    """One thread for each physical core that this process may use, within its cgroup quota."""
    if not hasattr(os, "sched_getaffinity"):
        import psutil

        return min(psutil.cpu_count(logical=False) or os.cpu_count() or 1, MAX_THREADS)
    cpus = os.sched_getaffinity(0)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    threads = len({read_setting(root / topology.format(cpu)) or cpu for cpu in cpus})
    for folder in cgroup_folders("cpu", root):
        limit = read_setting(folder / "cpu.max") or read_setting(folder / "cpu.cfs_quota_us") + read_setting(
            folder / "cpu.cfs_period_us"
        )
        match limit.split():
            case [quota, period] if quota.isdigit() and period.isdigit():
                threads = min(threads, math.floor(int(quota) / int(period) + 0.5))
    return max(1, min(threads, MAX_THREADS))
