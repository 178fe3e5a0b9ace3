"""Checked access to a model file's sizes and tensors."""

from typing import Any

import numpy as np

from hybrid.errors import HybridError
from hybrid.formats.gguf_file import ModelFile, Tensor
from hybrid.kernels.arithmetic import MAX_WEIGHT_EXPONENT
from hybrid.kernels.interface import Floats, Linear, bad_weights


class Fields:
    """Keys are given without the architecture in front. It notes which tensors have been asked for."""

    def __init__(self, file: ModelFile, architecture: str) -> None:
        self.file, self.architecture = file, architecture
        self.unused = dict.fromkeys(file.tensors)

    def error(self, problem: str) -> HybridError:
        return HybridError(f"{self.file.path}: {problem}")

    def get(self, key: str, kind: type, *default: Any) -> Any:
        return self.file.get(f"{self.architecture}.{key}", kind, *default)

    def size(self, key: str, *default: int, least: int = 1, most: int = 1 << 24) -> int:
        return int(self._within(key, self.get(key, int, *default), least, most))

    def number(self, key: str, *default: float, least: float = 1e-30, most: float = 1e12) -> float:
        return self._within(key, self.get(key, float, *default), least, most)

    def factor(self, key: str, default: float = 1.0) -> float:
        """A multiplier or divisor, for which 0 means none. The range keeps what it scales finite."""
        return self._within(key, self.get(key, float, 0.0) or default, 1e-6, 1e6)

    def _within(self, key: str, value: float, least: float, most: float) -> float:
        if not least <= value <= most:
            raise self.error(f"{self.architecture}.{key} is {value}, and Hybrid supports {least} to {most}.")
        return value

    def has(self, name: str) -> bool:
        return name in self.file.tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A size of -1 stands for any."""
        if not self.has(name):
            raise self.error(f"the tensor {name} is missing. The file is not a whole {self.architecture} model.")
        tensor = self.file.tensors[name]
        sizes = zip(tensor.shape, shape, strict=False)
        if len(tensor.shape) != len(shape) or not all(a > 0 and b in (a, -1) for a, b in sizes):
            wanted = " x ".join("n" if size < 0 else str(size) for size in shape)
            found = " x ".join(map(str, tensor.shape))
            raise self.error(f"the tensor {name} is {found}, but the metadata calls for {wanted}. Convert it again.")
        self.unused.pop(name, None)
        return tensor

    def values(self, name: str, *shape: int, limit: float = 2.0**MAX_WEIGHT_EXPONENT) -> Floats:
        tensor = self.tensor(name, *shape)
        values = tensor.floats().reshape(tensor.shape)
        if not (np.abs(values) < limit).all():
            raise bad_weights(tensor)
        return values

    def optional(self, name: str, *shape: int) -> Floats | None:
        return self.values(name, *shape) if self.has(name) else None

    def linear(self, stem: str, *shape: int) -> Linear:
        weight = self.tensor(f"{stem}.weight", *shape)
        return Linear(weight, self.optional(f"{stem}.bias", *weight.shape[:-1]))


def slice_linear(linear: Linear, start: int, stop: int) -> Linear:
    return Linear(linear.weight.slice_rows(start, stop), None if linear.bias is None else linear.bias[start:stop])
