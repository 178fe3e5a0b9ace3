import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

from predictors import FFN, PredictorError, Routing, Thresholds, effect, evaluate, fit_thresholds, train_low_rank

WIDTH, NEURONS = 96, 192


def make_inputs(rows, seed=0, width=WIDTH):
    """Synthetic, but shaped like a model's: a decaying spectrum, a mean, and one outsized channel."""
    basis = np.linalg.qr(np.random.default_rng(99).standard_normal((width, width)))[0]
    x = np.random.default_rng(seed).standard_normal((rows, width)) * 0.95 ** np.arange(width) @ basis + 0.2
    x[:, 0] += 4
    return x.astype(np.float32)


def make_ffn(activation, gated, seed=0, width=WIDTH):
    rng = np.random.default_rng(seed)

    def matrix():
        return (rng.standard_normal((NEURONS, width)) * np.exp(0.6 * rng.standard_normal((NEURONS, 1)))).astype("f4")

    first, x = matrix(), make_inputs(512, width=width)
    bias = -np.quantile(x @ first.T, 0.93 if "relu" in activation else 0.5, axis=0).astype("f4")
    if gated:
        return FFN(gate=first, gate_bias=bias, up=matrix(), down=matrix(), activation=activation)
    return FFN(up=first, up_bias=bias, down=matrix(), activation=activation)


def make_routing(rows, seed):
    """Two of five experts a token. Expert 3 is rare, and expert 4 is never chosen."""
    rng = np.random.default_rng(seed)
    ids = np.argsort(rng.random((rows, 3)), axis=1)[:, :2]
    ids[:3, 1] = 3
    return Routing(ids, rng.dirichlet([1, 1], rows).astype("f4"))


def factors(ffn, x):
    act = (lambda v: np.maximum(v, 0)) if "relu" in ffn.activation else (lambda v: v / (1 + np.exp(-v.astype("f8"))))
    if ffn.gate is None:
        return np.ones((len(x), NEURONS)), act(x @ ffn.up.T + ffn.up_bias)
    up = x @ ffn.up.T
    return act(x @ ffn.gate.T + ffn.gate_bias), act(up) if ffn.activation == "drelu" else up


def keeps(selector, x):
    return (x @ selector.first.T) @ selector.second.T + selector.bias >= 0


@pytest.mark.parametrize(("activation", "gated"), [("relu", False), ("relu", True), ("drelu", True)])
def test_low_rank_recalls_unseen_rows_and_reports_it_truly(activation, gated):
    ffn, x = make_ffn(activation, gated), make_inputs(1500, seed=1)
    [point] = train_low_rank(ffn, make_inputs(4096), [32], recalls=(), shares=[0.15])[32]
    hidden, keep = np.multiply(*factors(ffn, x)), keeps(point.selector, x)
    recall = keep[hidden != 0].mean()
    error = np.linalg.norm(hidden * ~keep @ ffn.down) / np.linalg.norm(hidden @ ffn.down)
    assert recall > 0.95
    assert (keep.mean(), recall) == pytest.approx((0.15, point.recall), abs=0.015)
    exact = evaluate(ffn, point.selector, x)
    assert (exact.gate_share, exact.recall, exact.error) == pytest.approx((keep.mean(), recall, error), rel=2e-3)


def test_training_does_not_end_behind_the_svd():
    """On Gaussian inputs the SVD is close to the best, so on few rows training can only overfit."""
    ffn, x = make_ffn("drelu", True), make_inputs(1024)
    svd, trained = (train_low_rank(ffn, x, [32], recalls=[0.99], epochs=epochs)[32][0] for epochs in (0, 30))
    assert trained.down_share <= svd.down_share


def test_training_favours_the_neurons_that_matter_and_is_seeded():
    ffn = make_ffn("relu", False)
    ffn.down[:16] *= 30
    x, unseen = (make_inputs(4096, seed) + np.random.default_rng(seed).normal(0, 0.4, (4096, WIDTH)) for seed in (2, 3))
    svd, first, again, other = (
        train_low_rank(ffn, x, [32], recalls=(), shares=[0.1], epochs=epochs, seed=seed)[32][0].selector
        for epochs, seed in [(0, 0), (8, 0), (8, 0), (8, 1)]
    )
    assert evaluate(ffn, first, unseen).error < 0.9 * evaluate(ffn, svd, unseen).error
    assert all(map(np.array_equal, vars(first).values(), vars(again).values()))
    assert not np.array_equal(first.second, other.second)


def test_curves_meet_their_recalls_and_a_higher_rank_keeps_less():
    recalls = [0.8, 0.95, 0.99]
    curves = train_low_rank(make_ffn("relu", False), make_inputs(2048), [32, 96], recalls=recalls, epochs=0)
    for points in curves.values():
        assert [point.recall for point in points] == pytest.approx(recalls, abs=0.003)
        assert points[0].error > points[1].error > points[2].error
    assert curves[96][2].down_share < curves[32][2].down_share
    assert curves[32][0].selector.first.shape == (32, WIDTH)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_a_predictor_survives_quantisation(kind):
    def round_trip(matrix):
        return gguf.dequantize(gguf.quantize(matrix, gguf.GGMLQuantizationType[kind]), gguf.GGMLQuantizationType[kind])

    ffn, options = make_ffn("relu", False), {"recalls": (), "shares": [0.15], "epochs": 1}
    [plain] = train_low_rank(ffn, make_inputs(2048), [32], **options)[32]
    [stored] = train_low_rank(ffn, make_inputs(2048), [32], round_trip=round_trip, **options)[32]
    assert np.array_equal(stored.selector.second, round_trip(plain.selector.second))
    assert stored.recall > plain.recall - 0.015


def test_dead_neurons_and_read_only_half_inputs():
    ffn, x = make_ffn("relu", True), make_inputs(512).astype(np.float16)
    x.flags.writeable = False
    ffn.gate[0] = ffn.gate_bias[0] = ffn.up[1] = ffn.down[2] = 0
    for point in [*train_low_rank(ffn, x, [32], epochs=1)[32], *fit_thresholds(ffn, x)]:
        assert all(array.dtype == np.float32 and np.isfinite(array).all() for array in vars(point.selector).values())


def test_thresholds_keep_their_shares_and_beat_one_shared_threshold():
    ffn, x = make_ffn("silu", True), make_inputs(1024, seed=1)
    shares = [(1, 1), (1, 0.5), (0.7, 0.7), (0.7, 0.4)]
    points = fit_thresholds(ffn, make_inputs(2048), shares=shares)
    assert np.array([(point.up_share, point.down_share) for point in points]) == pytest.approx(
        np.array(shares), abs=0.02
    )
    assert points[0].error == 0
    gate, up = factors(ffn, x)
    zeros, ones = np.zeros(NEURONS), np.ones(NEURONS)
    shared_down = Thresholds(zeros, ones * np.quantile(abs(gate * up), 0.5))
    shared_gate = Thresholds(ones * np.quantile(abs(gate), 0.3), zeros)
    assert evaluate(ffn, points[1].selector, x).error < 0.9 * evaluate(ffn, shared_down, x).error
    assert evaluate(ffn, points[2].selector, x).error < 0.9 * evaluate(ffn, shared_gate, x).error


@pytest.mark.parametrize("gated", [False, True])
def test_thresholds_skip_relu_zeros_for_free(gated):
    [point] = fit_thresholds(make_ffn("relu", gated), make_inputs(1024), shares=[(1, 1)])
    assert (point.error, point.recall) == (0, 1)
    assert point.down_share < 0.1
    assert point.up_share == (point.down_share if gated else 1)


def test_expert_thresholds_apply_after_the_router_weight():
    experts = [make_ffn("silu", True, seed) for seed in range(4)]
    experts.append(experts[0])
    [point] = fit_thresholds(experts, make_inputs(2048), make_routing(2048, 0), shares=[(0.7, 0.4)])
    selector, x, routing = point.selector, make_inputs(300, seed=1), make_routing(300, 1)
    output, lost, kept = np.zeros(x.shape), np.zeros(x.shape), []
    for (token, slot), expert in np.ndenumerate(routing.expert_ids):
        gate, up = (values[0] for values in factors(experts[expert], x[token : token + 1]))
        gate = gate * routing.weights[token, slot]
        keep_up = abs(gate) >= selector.gate_threshold[expert]
        keep = keep_up & (abs(gate * up) >= selector.threshold[expert])
        output[token] += gate * up @ experts[expert].down
        lost[token] += gate * up * ~keep @ experts[expert].down
        kept.append((keep_up.mean(), keep.mean()))
    exact = evaluate(experts, selector, x, routing)
    assert np.mean(kept, axis=0) == pytest.approx([0.7, 0.4], abs=0.03)
    assert np.mean(kept, axis=0) == pytest.approx([exact.up_share, exact.down_share], abs=1e-4)
    assert exact.error == pytest.approx(np.linalg.norm(lost) / np.linalg.norm(output), rel=1e-3)
    assert exact.squared_error == pytest.approx((lost**2).sum(axis=1).mean(), rel=1e-3)
    # The expert that no token reached has the weights of expert 0, and should get much the same thresholds.
    assert np.median(abs(np.log(selector.gate_threshold[4] / selector.gate_threshold[0]))) < 0.15


def test_the_sketched_error_of_a_wide_layer_is_near_the_exact_one():
    ffn, x = make_ffn("silu", True, width=640), make_inputs(2048, width=640)
    [point] = fit_thresholds(ffn, x, shares=[(0.7, 0.4)])
    assert point.error == pytest.approx(evaluate(ffn, point.selector, x).error, rel=0.1)


FINE, ROWS = make_ffn("relu", True), make_inputs(256)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: replace(FINE, activation="swish"), "Unknown activation"),
        (lambda: replace(FINE, down=FINE.down.T), "a row for each neuron"),
        (lambda: replace(FINE, up=FINE.up * np.nan), "NaN"),
        (lambda: train_low_rank(FINE, ROWS, [48]), "multiples of 32"),
        (lambda: train_low_rank(FINE, ROWS, [128]), "up to 96"),
        (lambda: train_low_rank(FINE, ROWS[:20], [32]), "too few"),
        (lambda: train_low_rank(FINE, ROWS * 0, [32]), "hardly vary"),
        (lambda: train_low_rank(FINE, ROWS, [32], recalls=[98]), "at most 1"),
        (lambda: train_low_rank(replace(FINE, gate_bias=FINE.gate_bias - 1e6), ROWS, [32]), "No neuron fires"),
        (lambda: fit_thresholds(replace(FINE, gate_bias=FINE.gate_bias - 1e6), ROWS), "No neuron fires"),
        (lambda: fit_thresholds(FINE, ROWS[:0]), "one or more rows"),
        (lambda: fit_thresholds(FINE, ROWS * np.inf), "infinity in inputs"),
        (lambda: fit_thresholds([FINE], ROWS), "with their routing"),
        (lambda: fit_thresholds([FINE], ROWS, make_routing(256, 0)), "unknown expert"),
        (lambda: fit_thresholds([FINE] * 5, ROWS, make_routing(9, 0)), "does not match"),
        (lambda: evaluate(FINE, Thresholds(np.zeros(3), np.zeros(3)), ROWS), "do not match"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(PredictorError, match=message):
        call()


def test_the_package_imports_nothing_of_the_runtime():
    code = "import sys, predictors; assert 'hybrid' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])


def test_effect_on_clamped_experts_equals_a_plain_loop():
    rng = np.random.default_rng(0)
    matrices = rng.standard_normal((3, 3, 40, 32), np.float32)
    experts = [FFN(gate=gate, up=up, down=down, activation="clamped_silu") for gate, up, down in matrices]
    x, ids = rng.standard_normal((50, 32), np.float32), rng.permuted(np.tile(np.arange(3), (50, 1)), axis=1)[:, :2]
    routing = Routing(ids, rng.random((50, 2), np.float32))
    selector = Thresholds(np.zeros((3, 40), np.float32), np.full((3, 40), 2, np.float32))
    output, change, energies = np.zeros((50, 32)), np.zeros((50, 32)), np.zeros((3, 40))
    for (token, rank), expert in np.ndenumerate(ids):
        gate, up, down = matrices[expert]
        opened = np.minimum(gate @ x[token], 7)
        hidden = opened / (1 + np.exp(-1.702 * opened)) * (np.clip(up @ x[token], -7, 7) + 1)
        hidden *= routing.weights[token, rank]
        output[token] += hidden @ down
        change[token] -= (hidden * (abs(hidden) < 2)) @ down
        energies[expert] += hidden**2 / 50
    result = effect(experts, selector, x, routing)
    np.testing.assert_allclose(result.change, change, atol=1e-3)
    np.testing.assert_allclose(result.hidden_energies, energies, rtol=1e-3, atol=1e-6)
    assert result.output_energy == pytest.approx((output**2).sum() / 50, rel=1e-4)
