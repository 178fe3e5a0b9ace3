"""How a pass gets arrays to its devices and between them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from hybrid.kernels.interface import Array, Backend


class Link(Protocol):
    def run(
        self, key: Hashable, work: Callable[[], tuple[Backend, Array]], inputs: Sequence[NDArray[Any]]
    ) -> NDArray[Any]:
        """Download the result of `work`, which may not be called again for an equal key."""

    def inputs(self, device: Backend, first: int = 0) -> list[Array]:
        """The pass's inputs from index `first` on."""

    def move(self, arrays: Sequence[Array], source: Backend, target: Backend, lasting: bool = False) -> list[Array]:
        """One transfer, in which None stays None. The results last for the layer, or if `lasting` for the pass."""

    def keep(self, *arrays: Array) -> None:
        """Queued work may use these until the pass ends."""


class PlainLink:
    """Downloads and uploads. Each move waits for its source."""

    def __init__(self) -> None:
        self._inputs: Sequence[NDArray[Any]] = ()
        self._kept: list[Array] = []
        self._residuals: dict[Backend, list[Array]] = {}

    def run(
        self, key: Hashable, work: Callable[[], tuple[Backend, Array]], inputs: Sequence[NDArray[Any]]
    ) -> NDArray[Any]:
        self._inputs = inputs
        try:
            device, result = work()
            return device.download(result)
        finally:
            self._inputs, self._kept, self._residuals = (), [], {}

    def inputs(self, device: Backend, first: int = 0) -> list[Array]:
        uploaded = [device.upload(array) for array in self._inputs[first:]]
        self.keep(*uploaded)
        return uploaded

    def move(self, arrays: Sequence[Array], source: Backend, target: Backend, lasting: bool = False) -> list[Array]:
        if source is target:
            return list(arrays)
        moved = [None if array is None else target.upload(source.download(array)) for array in arrays]
        if lasting:  # the one before has been downloaded, so it goes
            self._residuals[target] = moved
        return moved

    def keep(self, *arrays: Array) -> None:
        if self._inputs:
            self._kept += arrays
