"""Linear low-rank predictors: the whitened SVD of a layer's own weights, then trained on what fires."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from predictors.calibration import ScoreCurve, check_shares, share_needed, split_rows
from predictors.ffn import CHUNK_ROWS, FFN, Layer, PredictorError, Weights, checked_layer, chunks, tensor
from predictors.measure import measure
from predictors.selectors import Floats, LowRank, OperatingPoint

_RECALLS = (0.7, 0.8, 0.9, 0.95, 0.97, 0.98, 0.99, 0.995, 0.998, 0.999)
_BLOCK = 32  # the values that share a scale in Q8_0 and Q4_0
_HELD_OUT_ROWS = 2048
_CALIBRATION_PAIRS = 1_000_000
_BATCH_ROWS = 256
_LEARNING_RATE = 0.02
_MISS_WEIGHT = 8.0  # what missing an average firing neuron costs, where keeping a silent one costs 1
_RIDGE = 0.01
_PROBIT_TO_LOGIT = 1.7


@dataclass(frozen=True, eq=False)
class _Start:
    """The SVD in whitened space, where the input is `solve(root, x - mean)` and each neuron's score has variance 1."""

    mean: Tensor  # [width]
    root: Tensor  # [width, width], the Cholesky factor of the inputs' covariance
    directions: Tensor  # [rank, width], strongest first
    loadings: Tensor  # [neurons, rank]
    bias: Tensor  # [neurons]


def train_low_rank(
    ffn: FFN,
    inputs: Floats,
    ranks: Sequence[int],
    *,
    recalls: Sequence[float] = _RECALLS,
    shares: Sequence[float] = (),
    epochs: int = 4,
    round_trip: Callable[[Floats], Floats] | None = None,
    seed: int = 0,
) -> dict[int, list[OperatingPoint]]:
    """For each rank, a point for each of `recalls` and then of `shares` kept, on held-out rows of `inputs`.

    `inputs` is the FFN's normalised input, [tokens, width]. With no epochs the result is the SVD alone, a cheap way to
    compare ranks. `round_trip` quantises and dequantises a matrix; the points are then those of the stored values.
    """
    layer = checked_layer(ffn, inputs, None)
    if not len(ranks) or any(rank % _BLOCK or not 0 < rank <= ffn.up.shape[1] for rank in ranks):
        raise PredictorError(f"The ranks are {list(ranks)}. Give multiples of {_BLOCK}, up to {ffn.up.shape[1]}.")
    if epochs < 0:
        raise PredictorError(f"epochs is {epochs}. Give 0 or more.")
    check_shares("The recalls and shares", [*recalls, *shares])
    rows, held_out = split_rows(len(inputs), _HELD_OUT_ROWS, seed)
    start = _whitened_svd(layer, rows, max(ranks))
    examples = _examples(layer, rows, start) if epochs else None
    calibration_x = tensor(inputs[held_out])
    pairs = len(held_out) * len(ffn.up)
    picked = np.random.default_rng(seed).choice(pairs, min(pairs, _CALIBRATION_PAIRS), replace=False)
    contributions = _contributions(layer.experts[0], calibration_x).cpu().numpy().ravel()[picked]

    def scores(arrays: tuple[Tensor, Tensor, Tensor]) -> Floats:
        first, second, bias = arrays
        return (calibration_x @ first.T @ second.T + bias).cpu().numpy().ravel()[picked]

    curves = {}
    for rank in ranks:
        model = _Model(start, rank)
        best = _export(model, start, round_trip)
        if examples:
            _train(model, *examples, epochs, seed)
            # On little text, training can overfit and end up behind its start.
            trained = _export(model, start, round_trip)
            best = min(best, trained, key=lambda arrays: share_needed(scores(arrays), contributions))
        first, second, bias = best
        curve = ScoreCurve(scores(best), contributions > 0)
        levels = [*map(curve.threshold_for_recall, recalls), *map(curve.threshold_for_share, shares)]
        matrices = first.cpu().numpy(), second.cpu().numpy()
        selectors = [LowRank(*matrices, (bias - level).cpu().numpy()) for level in levels]
        curves[rank] = measure(layer, selectors, held_out, sketch=True)
    return curves


def _whitened_svd(layer: Layer, rows: NDArray[np.integer], rank: int) -> _Start:
    """The best low-rank fit to the scores on these inputs, which the SVD of the bare weights is not."""
    mean = torch.stack([tensor(layer.inputs[chunk]).sum(dim=0) for chunk in chunks(rows)]).sum(dim=0) / len(rows)
    covariance = mean.new_zeros(len(mean), len(mean), dtype=torch.float64)
    for chunk in chunks(rows):
        centred = tensor(layer.inputs[chunk]) - mean
        covariance += centred.T @ centred / len(rows)
    # The median, because a few channels of a language model are far larger than the rest. The second term outweighs
    # the float32 rounding in those channels.
    variances = covariance.diagonal()
    variances += _RIDGE * variances.median() + 1e-5 * variances
    root, failed = torch.linalg.cholesky_ex(covariance)
    if failed or not root.isfinite().all():
        raise PredictorError("The inputs hardly vary, or overflow. Give the FFN's normalised input on varied text.")
    root = root.float()

    scores, bias = _unit_scores(layer.experts[0], mean, root)
    directions = torch.linalg.eigh(scores.T @ scores).eigenvectors[:, -rank:].flip(1).T
    return _Start(mean, root, directions, scores @ directions.T, bias)


def _unit_scores(ffn: Weights, mean: Tensor, root: Tensor) -> tuple[Tensor, Tensor]:
    """The affine map from whitened inputs to what decides firing, in each neuron's own standard deviations."""

    def unit(matrix: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        spread = matrix.norm(dim=1).clamp_min(1e-20)
        return matrix / spread[:, None], (bias / spread).clamp(-30, 30)

    def whitened(matrix: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return unit(matrix @ root, matrix @ mean + bias)

    if ffn.gate is None:
        return whitened(ffn.up, ffn.up_bias)
    gate, gate_bias = whitened(ffn.gate, ffn.gate_bias)
    if ffn.activation != "drelu":
        return gate, gate_bias
    up, up_bias = whitened(ffn.up, ffn.up_bias)
    # Both must be positive. The tightest linear test for that weights each by how far below zero its mean is.
    gate_weight, up_weight = (-gate_bias).clamp_min(0.05), (-up_bias).clamp_min(0.05)
    return unit(gate * gate_weight[:, None] + up * up_weight[:, None], gate_bias * gate_weight + up_bias * up_weight)


class _Model(torch.nn.Module):
    """Whitened inputs -> logits. The gain is apart so that the other parameters all have a known scale."""

    def __init__(self, start: _Start, rank: int) -> None:
        super().__init__()
        loadings = start.loadings[:, :rank]
        # A score divided by the spread of what the rank leaves out is the probit of firing.
        residual = (1 - loadings.square().sum(dim=1)).clamp_min(1e-3).sqrt()
        self.first = torch.nn.Parameter(start.directions[:rank].clone(memory_format=torch.contiguous_format))
        self.second = torch.nn.Parameter(loadings.clone(memory_format=torch.contiguous_format))
        self.bias = torch.nn.Parameter(start.bias.clone())
        self.log_gain = torch.nn.Parameter((_PROBIT_TO_LOGIT / residual).log())

    def output_layer(self) -> tuple[Tensor, Tensor]:
        gain = self.log_gain.exp()
        return self.second * gain[:, None], self.bias * gain

    def forward(self, whitened: Tensor) -> Tensor:
        return functional.linear(whitened @ self.first.T, *self.output_layer())


def _contributions(ffn: Weights, x: Tensor) -> Tensor:
    """[tokens, neurons]: the norm of what each firing neuron adds to the output, and 0 for the rest."""
    contributions = torch.mul(*ffn.factors(x)).abs_().mul_(ffn.down_norms)
    return contributions.mul_(ffn.fires(contributions))


def _examples(layer: Layer, rows: NDArray[np.integer], start: _Start) -> tuple[Tensor, Tensor]:
    """Whitened inputs, and the cost of missing each neuron (0 where it is silent). In 16 bits, in host memory."""
    whitened = torch.empty(len(rows), len(start.mean), dtype=torch.float16)
    misses = torch.empty(len(rows), *layer.neuron_shape, dtype=torch.bfloat16)
    total, firings = 0.0, 0
    for index, chunk in enumerate(chunks(rows)):
        x, part = tensor(layer.inputs[chunk]), slice(index * CHUNK_ROWS, (index + 1) * CHUNK_ROWS)
        whitened[part] = torch.linalg.solve_triangular(start.root.T, x - start.mean, upper=True, left=False)
        misses[part] = contributions = _contributions(layer.experts[0], x)
        total, firings = total + float(contributions.sum()), firings + int(contributions.count_nonzero())
    for block in misses.split(CHUNK_ROWS) if firings else ():
        # Half is for firing at all, since faint neurons mark where the boundary is. The cap tames outliers.
        block.copy_(((block * (firings / total)).clamp_(max=30) + (block > 0)) * (_MISS_WEIGHT / 2))
    return whitened, misses


@torch.enable_grad()
def _train(model: _Model, whitened: Tensor, misses: Tensor, epochs: int, seed: int) -> None:
    device, (rank, width) = model.first.device, model.first.shape
    # Adam moves every element by about its rate, so the rate follows the elements' size.
    rates = [(model.first, width**-0.5), (model.second, rank**-0.5), (model.bias, 0.5), (model.log_gain, 0.5)]
    optimiser = torch.optim.Adam([{"params": [values], "lr": _LEARNING_RATE * rate} for values, rate in rates])
    steps = epochs * math.ceil(len(whitened) / _BATCH_ROWS)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 10, 1) * (1 - step / steps))
    generator = torch.Generator().manual_seed(seed)
    for _ in range(epochs):
        for batch in torch.randperm(len(whitened), generator=generator).split(_BATCH_ROWS):
            logits = model(whitened[batch].to(device).float())
            miss = misses[batch].to(device).float()
            # The gradient of the weighted cross-entropy, written out: the loss would cost as much as the matrices.
            # The clamp keeps denormals, which are slow, out of the products.
            keep = logits.detach().clamp(-20, 20).sigmoid_()
            optimiser.zero_grad()
            logits.backward(keep * (1 - miss.sign() + miss) - miss)
            optimiser.step()
            schedule.step()


@torch.no_grad()
def _export(
    model: _Model, start: _Start, round_trip: Callable[[Floats], Floats] | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The model as two matrices and a bias on raw inputs."""
    second, bias = model.output_layer()
    first = torch.linalg.solve_triangular(start.root, model.first, upper=False, left=False)
    # A block's rounding error follows its largest value, so each component's size is shared evenly between its column
    # of `second` and the value that it multiplies.
    value_sizes = (model.first.square().sum(dim=1) + (first @ start.mean).square()).sqrt()
    balance = (second.square().mean(dim=0).sqrt().clamp_min(1e-3) / value_sizes).sqrt()
    first, second = (first * balance[:, None]).contiguous(), second / balance
    if round_trip:
        first, second = (tensor(round_trip(matrix.cpu().numpy())) for matrix in (first, second))
    # After rounding, so that the bias cancels the error that rounding makes on the mean input.
    return first, second, bias - second @ (first @ start.mean)
