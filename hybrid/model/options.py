"""The settings that size a model's caches and buffers."""

from dataclasses import dataclass
from numbers import Integral

from hybrid.errors import HybridError
from hybrid.kernels.arithmetic import CACHE_TYPES, MAX_CONTEXT

DEFAULT_CONTEXT, DEFAULT_BATCH, MAX_BATCH, MAX_SLOTS = 4096, 512, 1 << 20, 256
DEFAULT_DRAFT = 15  # with the token before them, as many widths of a pass as the CPU keeps recordings of


def check_count(name: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise HybridError(f"{name} must be a whole number from {least} to {most}, but it is {value!r}.")


@dataclass(frozen=True)
class Options:
    context: int | None = None  # None is the smaller of the model's own and DEFAULT_CONTEXT; 0 is the model's own
    batch: int = DEFAULT_BATCH
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    slots: int = 1
    dense: bool = False  # ignore neuron selectors

    def __post_init__(self) -> None:
        if self.context is not None:
            check_count("The context", self.context, 0, MAX_CONTEXT)
        check_count("The batch size", self.batch, 1, MAX_BATCH)
        check_count("The number of slots", self.slots, 1, MAX_SLOTS)
        for name in (self.cache_type_k, self.cache_type_v):
            if name not in CACHE_TYPES:
                raise HybridError(f"{name!r} is not a KV cache type. Use one of {', '.join(CACHE_TYPES)}.")
