"""What selectors keep and lose on given rows."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from predictors.ffn import FFN, Layer, PredictorError, Routing, checked_layer, chunks, tensor
from predictors.selectors import Effect, Floats, LowRank, OperatingPoint, Thresholds

_SKETCH_WIDTH = 256


def evaluate(
    ffn: FFN | Sequence[FFN], selector: LowRank | Thresholds, inputs: Floats, routing: Routing | None = None
) -> OperatingPoint:
    """Measure a selector exactly on every row of `inputs`, [tokens, width]."""
    layer = _checked(ffn, selector, inputs, routing)
    return measure(layer, [selector], np.arange(len(inputs)), sketch=False)[0]


def effect(
    ffn: FFN | Sequence[FFN], selector: LowRank | Thresholds, inputs: Floats, routing: Routing | None = None
) -> Effect:
    """What a selector does to the output for each row of `inputs`, so that a caller can follow it downstream."""
    layer = _checked(ffn, selector, inputs, routing)
    energies = tensor(np.zeros((len(layer.experts), layer.neuron_shape[-1])))
    changes, output_energy = [], 0.0
    for chunk in chunks(np.arange(len(inputs))):
        output, change = energies.new_zeros(2, len(chunk), inputs.shape[1])
        for expert_id, positions, x, router_weights in layer.routed(chunk):
            expert = layer.experts[expert_id]
            gate, up = expert.factors(x)
            gate = gate * router_weights
            hidden = gate * up
            ((_, keep),) = _masks([selector], expert_id, x, gate.abs(), hidden.abs())
            output.index_add_(0, positions, hidden @ expert.down)
            change.index_add_(0, positions, (hidden * ~keep) @ expert.down, alpha=-1)
            energies[expert_id] += hidden.square().sum(dim=0) / len(inputs)
        changes.append(change.cpu().numpy())
        output_energy += float(output.double().square().sum()) / len(inputs)
    return Effect(np.concatenate(changes), output_energy, energies.cpu().numpy().reshape(layer.neuron_shape))


def _checked(
    ffn: FFN | Sequence[FFN], selector: LowRank | Thresholds, inputs: Floats, routing: Routing | None
) -> Layer:
    layer = checked_layer(ffn, inputs, routing)
    if isinstance(selector, LowRank):
        rank = len(selector.first)
        shapes = [selector.first.shape, selector.second.shape, selector.bias.shape]
        fits = routing is None and shapes == [(rank, inputs.shape[1]), (*layer.neuron_shape, rank), layer.neuron_shape]
    else:
        fits = selector.gate_threshold.shape == selector.threshold.shape == layer.neuron_shape
    if not fits:
        raise PredictorError("The selector's shapes do not match this FFN. Pass the FFN that it was trained for.")
    return layer


def measure(
    layer: Layer, selectors: Sequence[LowRank | Thresholds], rows: NDArray[np.integer], *, sketch: bool
) -> list[OperatingPoint]:
    """With `sketch`, errors are taken in a random projection, so that a point costs a fraction of the down matrix."""
    width = layer.inputs.shape[1]
    downs = [expert.down for expert in layer.experts]
    if sketch and width > 2 * _SKETCH_WIDTH:
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (width, _SKETCH_WIDTH))
        projection = tensor(signs / math.sqrt(_SKETCH_WIDTH))
        downs = [down @ projection for down in downs]

    kept = np.zeros((len(selectors), 3), np.int64)  # up rows, down rows, firing neurons
    lost_energy = np.zeros(len(selectors))
    pairs, firings, energy = 0, 0, 0.0
    for chunk in chunks(rows):
        output = downs[0].new_zeros(len(chunk), width)
        lost = downs[0].new_zeros(len(selectors), len(chunk), downs[0].shape[1])
        for expert_id, positions, x, router_weights in layer.routed(chunk):
            expert = layer.experts[expert_id]
            gate, up = expert.factors(x)
            gate = gate * router_weights
            hidden = gate * up
            fires = expert.fires(hidden.abs() * expert.down_norms)
            output.index_add_(0, positions, hidden @ expert.down)
            pairs, firings = pairs + fires.numel(), firings + int(fires.count_nonzero())
            for index, (keep_up, keep) in enumerate(_masks(selectors, expert_id, x, gate.abs(), hidden.abs())):
                kept[index] += [int(mask.count_nonzero()) for mask in (keep_up, keep, keep & fires)]
                lost[index].index_add_(0, positions, (hidden * ~keep) @ downs[expert_id])
        energy += float(output.double().square().sum())
        lost_energy += [float(change.double().square().sum()) for change in lost]
    if not math.isfinite(energy + lost_energy.sum()):
        raise PredictorError("The FFN's output overflows float32. Check the weights and the inputs' scale.")

    return [
        OperatingPoint(
            selector,
            gate_share=up_rows / pairs if isinstance(selector, LowRank) else 1.0,
            up_share=up_rows / pairs,
            down_share=down_rows / pairs,
            recall=recalled / firings if firings else 1.0,
            error=math.sqrt(change / energy) if energy else 0.0,
            squared_error=change / len(rows),
        )
        for selector, (up_rows, down_rows, recalled), change in zip(
            selectors, kept.tolist(), lost_energy.tolist(), strict=True
        )
    ]


def _masks(
    selectors: Sequence[LowRank | Thresholds], expert_id: int, x: Tensor, gate_size: Tensor, hidden_size: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each selector, the up rows and the down rows that it reads: bool [tokens, neurons]."""
    scored = None
    for selector in selectors:
        if isinstance(selector, LowRank):
            if scored is not selector.second:  # the points of one curve differ only in their bias
                scored, scores = selector.second, x @ tensor(selector.first).T @ tensor(selector.second).T
            keep = scores + tensor(selector.bias) >= 0
            yield keep, keep
        else:
            keep_up = gate_size >= tensor(np.atleast_2d(selector.gate_threshold)[expert_id])
            yield keep_up, keep_up & (hidden_size >= tensor(np.atleast_2d(selector.threshold)[expert_id]))
