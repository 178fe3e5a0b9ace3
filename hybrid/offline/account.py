"""The one account of bytes: what each piece of a model stores and reads, and what running it needs besides."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hybrid.kernels import arithmetic as spec
from hybrid.kernels.arithmetic import BLOCK, ceil_div, round_up
from hybrid.kernels.interface import FfnWeights, Linear, Norm
from hybrid.model.description import Description, LayerDescription
from solver import Block, Hardware, Layer, Placement, Problem

CUDA_CONTEXT_BYTES = 384 << 20  # an estimate for the driver, cuBLAS and the allocator's slack; no GPU has measured it
TOKENS_PER_OUTPUT = 16  # a batch on the hot device yields logits for one token in this many
_LARGEST_TILE, _SMALLEST_TILE = 1 << 20, 1 << 12
_TILE_BYTES = 64  # of temporaries, for each value of a tile
_SCRATCH_SHARE = 8

Frequencies = list[NDArray[np.float64]]
"""For each layer, [matrices, units]: the share of tokens for which a unit's gate, up and down weights are read."""


def row_bytes(linear: Linear, on_cpu: bool = False) -> float:
    """A row in memory, with its bound and bias. The CPU holds 16-bit blocks where torch holds floats."""
    tensor = linear.weight
    if tensor.type in spec.PEAK_CODE:
        size = tensor.row_bytes
    elif on_cpu:
        size = ceil_div(tensor.width, BLOCK) * (2 * BLOCK + 4)
    else:
        size = tensor.row_bytes if tensor.type in spec.FLOAT_TYPES else 4 * tensor.width
    return size + (4 if linear.bias is None else 8)


def matrix_bytes(linear: Linear, on_cpu: bool = False) -> int:
    return int(linear.weight.rows * row_bytes(linear, on_cpu))


def _norm_bytes(norm: Norm) -> int:
    return norm.weight.nbytes * (1 if norm.bias is None else 2)


def unit_read_bytes(weights: FfnWeights) -> NDArray[np.float64]:
    """[matrices]: the file's bytes for one unit."""
    share = weights.unit_neurons / (weights.experts * weights.neurons)
    return np.array([linear.weight.nbytes * share for linear in weights.matrices])


def unit_bytes(weights: FfnWeights, on_cpu: bool = False) -> int:
    share = weights.unit_neurons / (weights.experts * weights.neurons)
    size = int(np.ceil(sum(matrix_bytes(linear, on_cpu) for linear in weights.matrices) * share))
    if weights.neuron_major:  # its id and thresholds, and the bias of its expert if it is the first
        return size + 12 + (0 if weights.down.bias is None else 4 * weights.width)
    return size + 4 * weights.width


def trunk(layer: LayerDescription, on_cpu: bool = False) -> Block:
    """Attention with its cache, the norms and the selector. A token reads half the context, on average."""
    shape = layer.attention
    vectors = sum(map(_norm_bytes, layer.norms.values())) + sum(
        v.nbytes for v in (layer.sinks, layer.ffn.bias) if v is not None
    )
    stored = sum(matrix_bytes(linear, on_cpu) for linear in layer.trunk_matrices) + vectors + shape.cache_bytes
    seen = min(shape.context / 2, shape.window or shape.context)
    return Block(stored, sum(linear.weight.nbytes for linear in layer.trunk_matrices) + seen * shape.position_bytes)


def output(model: Description, on_cpu: bool = False) -> Block:
    return Block(matrix_bytes(model.output, on_cpu) + _norm_bytes(model.output_norm), model.output.weight.nbytes)


def cold_bytes(model: Description, placement: Placement) -> int:
    """What stays in main memory: weights and KV cache."""
    total = 0 if placement.hot_output else output(model, on_cpu=True).stored_bytes
    for layer, hot_trunk, hot_units in zip(model.layers, placement.hot_trunks, placement.hot_units, strict=True):
        total += 0 if hot_trunk else trunk(layer, on_cpu=True).stored_bytes
        total += (layer.ffn.weights.units - len(hot_units)) * unit_bytes(layer.ffn.weights, on_cpu=True)
    return total


def weight_bytes_per_token(model: Description, frequencies: Frequencies) -> float:
    """The weights that decoding one token reads, selectors included."""
    total = float(model.output.weight.nbytes)
    for layer, frequency in zip(model.layers, frequencies, strict=True):
        weights = layer.ffn.weights
        fill = weights.experts * weights.neurons / (weights.units * weights.unit_neurons)  # the last unit may be short
        total += sum(linear.weight.nbytes for linear in layer.trunk_matrices)
        total += float((unit_read_bytes(weights) * frequency.sum(axis=1)).sum()) * fill
        thresholds = (weights.gate_thresholds, weights.hidden_thresholds)
        total += sum(t.nbytes for t in thresholds if t is not None) * float(frequency[0].mean())
    return total


class Scratch(NamedTuple):
    """How much the hot device works on at once. Neither number changes a bit of the result."""

    batch: int
    tile: int
    nbytes: int


def scratch(model: Description, budget_bytes: int) -> Scratch:
    """The largest batch and tile that take an eighth of the budget at most, which leaves the rest for weights."""
    shape, neurons = model.layers[0].attention, max(layer.ffn.weights.neurons for layer in model.layers)
    head = round_up(shape.head_size, BLOCK)
    scores = max((4 * m.weight.rows for layer in model.layers for m in layer.ffn.selector_matrices), default=0)
    token_bytes = 48 * model.width + 24 * (shape.heads + 2 * shape.kv_heads) * head + 4 * scores + 1024
    one_query = shape.heads // shape.kv_heads * shape.capacity * head // BLOCK
    largest = max(linear.weight.rows * linear.weight.width for linear in model.matrices)
    batch, tile = model.options.batch, min(_LARGEST_TILE, max(largest, _SMALLEST_TILE))
    while True:
        # However small the tile, one token's row or one query's scores are worked on at once.
        tile_bytes = _TILE_BYTES * max(tile, one_query, neurons, model.width)
        batch_bytes = batch * token_bytes + ceil_div(batch, TOKENS_PER_OUTPUT) * 8 * model.vocabulary
        if tile_bytes + batch_bytes <= budget_bytes // _SCRATCH_SHARE or (batch == 1 and tile <= _SMALLEST_TILE):
            return Scratch(batch, tile, tile_bytes + batch_bytes)
        if batch > 1 and (batch_bytes > tile_bytes or tile <= _SMALLEST_TILE):
            batch = ceil_div(batch, 2)
        else:
            tile //= 2


def dense_frequencies(model: Description) -> Frequencies:
    """With no neuron skipped, and every expert called equally often."""
    return [
        np.full(
            (len(ffn.weights.matrices), ffn.weights.units), ffn.router.used / ffn.weights.experts if ffn.router else 1.0
        )
        for ffn in (layer.ffn for layer in model.layers)
    ]


def problem(model: Description, frequencies: Frequencies, budget_bytes: int, device: str) -> Problem:
    """For torch on the CPU, which stands in for a GPU in tests, there is no context and transfers are free."""
    layers = []
    for layer, frequency in zip(model.layers, frequencies, strict=True):
        weights = layer.ffn.weights
        layers.append(
            Layer(trunk(layer), unit_bytes(weights), (unit_read_bytes(weights)[:, None] * frequency).sum(axis=0))
        )
    reserve = scratch(model, budget_bytes).nbytes + (CUDA_CONTEXT_BYTES if device == "cuda" else 0)
    return Problem(
        layers, output(model), reserve, budget_bytes, Hardware() if device == "cuda" else Hardware(transfer_seconds=0)
    )
