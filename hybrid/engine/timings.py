"""Where the time went. Each moment is counted once, and compiling is never part of another phase."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from hybrid.kernels.cpu.compiler import Kernel


class Timings:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.tokens = {"cache": 0, "prompt": 0, "predicted": 0}

    @contextmanager
    def measure(self, phase: str) -> Iterator[None]:
        start, compiled = time.perf_counter(), Kernel.compile_seconds
        try:
            yield
        finally:
            elapsed = time.perf_counter() - start
            compiling = min(Kernel.compile_seconds - compiled, elapsed)
            self.seconds[phase] += elapsed - compiling
            self.seconds["compile"] += compiling

    def report(self) -> dict[str, float]:
        """With llama.cpp's names. A rate over no tokens is left out."""
        fields: dict[str, float] = {f"{phase}_n": count for phase, count in self.tokens.items()}
        fields |= {f"{phase}_ms": 1000 * self.seconds[phase] for phase in ("prompt", "predicted", "sample", "compile")}
        for phase in ("prompt", "predicted"):
            if self.tokens[phase] and self.seconds[phase]:
                fields[f"{phase}_per_token_ms"] = 1000 * self.seconds[phase] / self.tokens[phase]
                fields[f"{phase}_per_second"] = self.tokens[phase] / self.seconds[phase]
        return fields
