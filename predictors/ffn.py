"""An FFN as arrays, the checks on them, and its forward pass in torch."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from predictors.selectors import Floats

CHUNK_ROWS = 1024  # bounds every [tokens, neurons] float32 temporary

_CLAMP_LIMIT, _CLAMPED_SLOPE = 7.0, 1.702


def _clamped_silu(values: Tensor) -> Tensor:
    clamped = values.clamp(max=_CLAMP_LIMIT)
    return clamped * torch.sigmoid(_CLAMPED_SLOPE * clamped)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu2": lambda values: functional.relu(values).square(),
    "drelu": functional.relu,  # on the gate and on up, as in Bamboo
    "silu": functional.silu,
    "clamped_silu": _clamped_silu,  # gpt-oss's, which also clamps up and adds 1 to it
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class PredictorError(Exception):
    """The arrays or settings cannot be trained on. The message gives the cause and the fix."""


@dataclass(frozen=True, eq=False, kw_only=True)
class FFN:
    """`hidden @ down`, where hidden is `act(gate) * up`, or `act(up)` with no gate. Matrices are [neurons, width]."""

    up: Floats
    down: Floats
    activation: str
    gate: Floats | None = None
    up_bias: Floats | None = None
    gate_bias: Floats | None = None

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise PredictorError(f"Unknown activation {self.activation!r}. Use one of {', '.join(ACTIVATIONS)}.")
        if self.gate is None and (self.activation in ("drelu", "clamped_silu") or self.gate_bias is not None):
            raise PredictorError("drelu, clamped_silu and gate_bias need a gate matrix. Pass `gate`.")
        if self.up.ndim != 2 or not self.up.size:
            raise PredictorError(f"up has the shape {self.up.shape}. Pass it as [neurons, width].")
        for name in ("up", "down", "gate", "up_bias", "gate_bias"):
            array, shape = getattr(self, name), self.up.shape[:1] if name.endswith("bias") else self.up.shape
            if array is None:
                continue
            if array.shape != shape:
                raise PredictorError(f"{name} has the shape {array.shape}. Pass it as {shape}, a row for each neuron.")
            _check_finite(name, array)


@dataclass(frozen=True, eq=False)
class Routing:
    """Where a mixture of experts sent each input row."""

    expert_ids: NDArray[np.integer]  # [tokens, experts used]
    weights: Floats  # the same shape: what each expert's output is multiplied by


class Weights:
    """An FFN on the training device."""

    def __init__(self, ffn: FFN) -> None:
        self.activation = ffn.activation
        self.has_exact_zeros = "relu" in ffn.activation
        self.up, self.down = tensor(ffn.up), tensor(ffn.down)
        self.gate = None if ffn.gate is None else tensor(ffn.gate)
        self.up_bias = tensor(np.zeros(len(ffn.up)) if ffn.up_bias is None else ffn.up_bias)
        self.gate_bias = tensor(np.zeros(len(ffn.up)) if ffn.gate_bias is None else ffn.gate_bias)
        self.down_norms = self.down.norm(dim=1)

    def factors(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, width] -> act(gate) and up, each [tokens, neurons]. Their product is hidden."""
        act = ACTIVATIONS[self.activation]
        up = functional.linear(x, self.up, self.up_bias)
        if self.gate is None:
            return up.new_ones(()).expand_as(up), act(up)
        if self.activation == "clamped_silu":
            up = up.clamp(-_CLAMP_LIMIT, _CLAMP_LIMIT) + 1
        return act(functional.linear(x, self.gate, self.gate_bias)), act(up) if self.activation == "drelu" else up

    def fires(self, contributions: Tensor) -> Tensor:
        """|hidden| x the down row's norm, [tokens, neurons] -> the neurons that recall counts."""
        if self.has_exact_zeros:
            return contributions > 0
        return contributions > 0.5 * contributions.square().mean(dim=1, keepdim=True).sqrt()


@dataclass(frozen=True, eq=False)
class Layer:
    """A checked FFN with its inputs. A dense FFN is one expert that every token takes with a weight of 1."""

    experts: list[Weights]
    inputs: Floats
    routing: Routing
    neuron_shape: tuple[int, ...]  # [neurons] or [experts, neurons]

    def routed(self, rows: NDArray[np.integer]) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """For each expert that `rows` reach: its id, their positions in `rows`, inputs and [tokens, 1] weights."""
        x, expert_ids, weights = tensor(self.inputs[rows]), self.routing.expert_ids[rows], self.routing.weights[rows]
        for expert in np.unique(expert_ids):
            tokens, slots = np.nonzero(expert_ids == expert)
            positions = torch.as_tensor(tokens, device=x.device)
            yield int(expert), positions, x[positions], tensor(weights[tokens, slots])[:, None]


def checked_layer(ffn: FFN | Sequence[FFN], inputs: Floats, routing: Routing | None) -> Layer:
    experts = [ffn] if isinstance(ffn, FFN) else list(ffn)
    if isinstance(ffn, FFN) != (routing is None):
        raise PredictorError("Pass one FFN with no routing, or a list of experts with their routing.")
    if len({(expert.up.shape, expert.activation, expert.gate is None) for expert in experts}) != 1:
        raise PredictorError("Pass one or more experts, all of the same shape and activation.")
    neurons, width = experts[0].up.shape
    if inputs.ndim != 2 or inputs.shape[1] != width or not len(inputs):
        raise PredictorError(f"The inputs have the shape {inputs.shape}. Pass one or more rows of width {width}.")
    _check_finite("inputs", inputs)
    if routing is None:
        dense = Routing(np.zeros((len(inputs), 1), np.int64), np.ones((len(inputs), 1), np.float32))
        return Layer([Weights(experts[0])], inputs, dense, (neurons,))
    ids = routing.expert_ids
    if ids.ndim != 2 or ids.shape != routing.weights.shape or len(ids) != len(inputs) or not ids.size:
        raise PredictorError(f"The routing does not match the inputs. Pass both arrays as [{len(inputs)}, used].")
    if ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= len(experts):
        raise PredictorError(f"The routing names an unknown expert. Pass integers from 0 to {len(experts) - 1}.")
    _check_finite("the router weights", routing.weights)
    return Layer([Weights(expert) for expert in experts], inputs, routing, (len(experts), neurons))


def tensor(array: Floats) -> Tensor:
    """float32 on the training device. On the CPU it may share the array's memory, so it is never written to."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        values = torch.from_numpy(np.ascontiguousarray(array, dtype=np.float32))
    return values.to("cuda" if torch.cuda.is_available() else "cpu")


def chunks(rows: NDArray[np.integer]) -> Iterator[NDArray[np.integer]]:
    return (rows[start : start + CHUNK_ROWS] for start in range(0, len(rows), CHUNK_ROWS))


def _check_finite(name: str, array: Floats) -> None:
    for start in range(0, len(array), CHUNK_ROWS):
        if not np.isfinite(array[start : start + CHUNK_ROWS]).all():
            raise PredictorError(f"There is a NaN or an infinity in {name}. Check the model that they came from.")
