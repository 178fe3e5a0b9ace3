"""Logits as they are generated: hashed, and perhaps saved, without holding them in memory."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from hybrid.kernels.interface import Floats
from hybrid.storage import atomic_write


class LogitsRecord:
    def __init__(self, file: BinaryIO | None, vocabulary: int, hashed: bool) -> None:
        self._file, self._vocabulary, self._rows = file, vocabulary, 0
        self._digest = hashlib.sha256() if hashed else None
        self.write_header()

    def write_header(self) -> None:
        """NumPy pads a header so that the number of rows can grow in place."""
        if self._file:
            self._file.seek(0)
            header = {"descr": "<f4", "fortran_order": False, "shape": (self._rows, self._vocabulary)}
            np.lib.format.write_array_header_1_0(self._file, header)

    def add(self, logits: Floats) -> None:
        self._rows += 1
        if self._digest:
            self._digest.update(logits.data)
        if self._file:
            self._file.write(logits.data)

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest() if self._digest else ""


@contextmanager
def record_logits(path: Path | None, vocabulary: int, hashed: bool) -> Iterator[LogitsRecord]:
    with ExitStack() as stack:
        file = stack.enter_context(stack.enter_context(atomic_write(path)).open("wb")) if path else None
        record = LogitsRecord(file, vocabulary, hashed)
        yield record
        record.write_header()
