"""Per-neuron thresholds on the gate and on the activation, for SwiGLU and for experts.

Skipping a neuron loses |hidden| x its down row's norm. Each stage cuts its best estimate of that loss at one level
for the whole layer, so a neuron's threshold is the level over its importance.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from predictors.calibration import ScoreCurve, check_shares, split_rows
from predictors.ffn import FFN, Layer, Routing, checked_layer, tensor
from predictors.measure import measure
from predictors.selectors import Floats, OperatingPoint, Thresholds

_SHARES = tuple((up, up * down) for up in (1.0, 0.9, 0.8, 0.7, 0.55, 0.4) for down in (1.0, 0.85, 0.7, 0.6, 0.5, 0.35))
_FIT_ROWS = 1024
_HELD_OUT_ROWS = 512
_CALIBRATION_PAIRS = 100_000
_PRIOR_ROWS = 32
_LEAST, _MOST = 1e-30, 1e30  # thresholds that part zero from the rest, and that nothing reaches


def fit_thresholds(
    ffn: FFN | Sequence[FFN],
    inputs: Floats,
    routing: Routing | None = None,
    *,
    shares: Sequence[tuple[float, float]] = _SHARES,
    seed: int = 0,
) -> list[OperatingPoint]:
    """One point, measured on held-out rows of `inputs` [tokens, width], for each (up share, down share) to keep.

    The shares count only values that are not exactly zero, so (1, 1) loses nothing, and under ReLU still skips.
    An FFN with no gate must read every up row, and gives only the pairs whose up share is 1.
    """
    layer = checked_layer(ffn, inputs, routing)
    gated = layer.experts[0].gate is not None
    shares = [pair for pair in shares if gated or pair[0] == 1]
    check_shares("The shares (an up share must be 1 with no gate)", [share for pair in shares for share in pair])
    rows, held_out = split_rows(len(inputs), _HELD_OUT_ROWS, seed)
    rng = np.random.default_rng(seed)
    gate_importance, gate_scores, scores, fires = _score(layer, rng.permutation(rows)[:_FIT_ROWS], rng)
    importance = torch.stack([expert.down_norms for expert in layer.experts]).cpu().numpy()
    least = _LEAST if layer.experts[0].has_exact_zeros else 0.0

    def per_neuron(level: float, importance: Floats, least: float) -> Floats:
        thresholds = level / np.maximum(importance.astype(np.float64), _LEAST)
        return thresholds.clip(least, _MOST).astype(np.float32).reshape(layer.neuron_shape)

    gate_curve = ScoreCurve(gate_scores[gate_scores != 0], fires[gate_scores != 0])
    gate_scores, scores, fires = (values[scores != 0] for values in (gate_scores, scores, fires))
    curves: dict[float, ScoreCurve] = {}
    selectors = []
    for up_share, down_share in shares:
        gate_level = gate_curve.threshold_for_share(up_share) if up_share < 1 else 0.0
        if up_share not in curves:
            curves[up_share] = ScoreCurve(scores * (gate_scores >= gate_level), fires)
        level = curves[up_share].threshold_for_share(down_share) if down_share < up_share else 0.0
        gate_threshold = per_neuron(gate_level, gate_importance, least if gated else 0.0)
        selectors.append(Thresholds(gate_threshold, per_neuron(level, importance, least)))
    return measure(layer, selectors, held_out, sketch=True)


def _score(
    layer: Layer, rows: NDArray[np.integer], rng: np.random.Generator
) -> tuple[Floats, Floats, Floats, NDArray[np.bool_]]:
    """The gate's importance [experts, neurons]; and for sampled pairs, each stage's score and whether they fire."""
    # An expert that few tokens reach, or none, leans on what it would do with any tokens of this layer.
    anyone = tensor(layer.inputs[rows[:_PRIOR_ROWS]])
    typical_up = [expert.factors(anyone)[1].abs().mean(dim=0) for expert in layer.experts]
    all_pairs = layer.routing.expert_ids[rows].size * layer.neuron_shape[-1]
    samples: list[list[Tensor]] = []
    for expert_id, _, x, router_weights in layer.routed(rows):
        expert = layer.experts[expert_id]
        gate, up = expert.factors(x)
        gate, up = (gate * router_weights).abs_(), up.abs_()
        typical_up[expert_id] = (up.sum(dim=0) + _PRIOR_ROWS * typical_up[expert_id]) / (len(x) + _PRIOR_ROWS)
        gate *= expert.down_norms
        contributions = gate * up
        count = int(gate.numel() * min(1.0, _CALIBRATION_PAIRS / all_pairs))
        picked = torch.as_tensor(rng.choice(gate.numel(), count, replace=False), device=x.device)
        columns = (gate * typical_up[expert_id], contributions, expert.fires(contributions))
        samples.append([column.flatten()[picked] for column in columns])
    gate_scores, scores, fires = (torch.cat(column).cpu().numpy() for column in zip(*samples, strict=True))
    importance = torch.stack([up * expert.down_norms for up, expert in zip(typical_up, layer.experts, strict=True)])
    return importance.cpu().numpy(), gate_scores, scores, fires
