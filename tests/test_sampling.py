import math
import random

import numpy as np
import pytest
from scipy.stats import chisquare

from hybrid.engine.sampling import Sampler, Sampling, _splitmix64
from hybrid.errors import HybridError

UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


def sampler_for(logits, banned=(), **settings):
    return Sampler(Sampling(**UNFILTERED | {"seed": 0} | settings), len(logits), banned)


def chances(logits, history=(), banned=(), **settings):
    logits = np.array(logits, np.float32)
    logits.flags.writeable = False
    ids, weights = sampler_for(logits, banned, **settings).candidates(logits, history)
    return dict(zip(ids.tolist(), weights / weights.sum(), strict=True))


def test_kept_tokens_and_chances_equal_transformers():
    transformers = pytest.importorskip("transformers")
    import torch

    rng = random.Random(0)
    for case in range(300):
        size = rng.choice([5, 300, 5000])
        logits = np.random.default_rng(case).normal(0, rng.choice([0.5, 2, 3]), size).astype(np.float32)
        history = [int(logits.argmax()), *rng.choices(range(size), k=20)]
        chain = {
            "repeat_penalty": (transformers.RepetitionPenaltyLogitsProcessor, rng.choice([1.0, 1.3])),
            "top_k": (transformers.TopKLogitsWarper, rng.choice([0, 0, 1, 3, 40, 2000])),
            "typical_p": (transformers.TypicalLogitsWarper, rng.choice([1, 1, 0.2, 0.9])),
            "top_p": (transformers.TopPLogitsWarper, rng.choice([1, 0.1, 0.6, 0.95])),
            "min_p": (transformers.MinPLogitsWarper, rng.choice([0, 0.001, 0.05, 0.5])),
            "temperature": (transformers.TemperatureLogitsWarper, rng.choice([0.3, 0.8, 2.0])),
        }
        scores = torch.tensor(logits[None], dtype=torch.float64)
        for name, (warper, value) in chain.items():
            if value != UNFILTERED.get(name, 1):
                scores = warper(value)(torch.tensor([history]), scores)
        ours = chances(logits, history, **{name: value for name, (_, value) in chain.items()})
        assert list(ours) == scores[0].isfinite().nonzero()[:, 0].tolist()
        np.testing.assert_allclose(list(ours.values()), scores[0].softmax(0)[list(ours)], rtol=1e-5, atol=1e-11)


@pytest.mark.parametrize("across", ["positions", "seeds"])
def test_draws_follow_the_softmax(across):
    logits = np.array([1, 0, 2, -1, 0.5, -2], np.float32)
    if across == "positions":
        sampler = sampler_for(logits, temperature=1.5)
        draws = np.array([sampler.sample(logits, range(position)) for position in range(8000)])
    else:
        draws = np.array([sampler_for(logits, temperature=1.5, seed=seed).sample(logits, []) for seed in range(8000)])
    expected = np.exp(logits.astype(float) / 1.5)
    expected /= expected.sum()
    assert chisquare(np.bincount(draws), expected * 8000).pvalue > 0.001
    pairs = np.bincount(draws[::2] * 6 + draws[1::2], minlength=36)
    assert chisquare(pairs, np.outer(expected, expected).ravel() * 4000).pvalue > 0.001


def test_draws_and_weights_are_pinned():
    assert _splitmix64(0, 0) == 0xE220A8397B1DCDAF  # SplitMix64's first output
    logits = (np.arange(5000) * 7919 % 4999 / 256).astype(np.float32)
    default, wide = Sampler(Sampling(seed=7), 5000), sampler_for(logits, seed=7, typical_p=0.9, repeat_penalty=1.1)
    assert [default.sample(logits, range(position)) for position in range(6)] == [3614, 3186, 2657, 2871, 1700, 844]
    assert [wide.sample(logits, range(position)) for position in range(6)] == [3614, 3263, 2746, 3025, 1753, 933]
    assert wide.candidates(logits, [])[1].sum() == 253881812261342


def test_draw_depends_on_seed_and_position_alone():
    logits = np.zeros(1000, np.float32)
    seven, eight = sampler_for(logits, seed=7), sampler_for(logits, seed=8)
    forwards = [seven.sample(logits, [1] * position) for position in range(20)]
    assert [seven.sample(logits, [2] * position) for position in reversed(range(20))] == forwards[::-1]
    assert [eight.sample(logits, [1] * position) for position in range(20)] != forwards
    assert (seven.seed, eight.seed) == (7, 8)


@pytest.mark.parametrize("seed", [None, -1])
def test_fresh_seeds_differ_and_can_be_replayed(seed):
    logits = np.zeros(1000, np.float32)
    samplers = [sampler_for(logits, seed=seed) for _ in range(3)]
    assert len({sampler.seed for sampler in samplers}) > 1
    assert sampler_for(logits, seed=samplers[0].seed).sample(logits, []) == samplers[0].sample(logits, [])


def test_ties_go_to_the_lowest_id():
    assert list(chances([0, 3, 3], temperature=0)) == [1]
    assert list(chances([0, 3, 3], top_p=0)) == [1]
    assert list(chances([1] * 4, top_p=0.5)) == [0, 1]
    assert list(chances([1] * 3000 + [2], top_k=3)) == [0, 1, 3000]


def test_penalties_count_the_last_tokens():
    penalties = {"repeat_penalty": 2, "frequency_penalty": 0.25, "presence_penalty": 1}
    logits, history = [4, -1, 1, 2], [3, 0, 0, 1]
    assert chances(logits, history, repeat_last_n=3, **penalties) == chances([0.5, -3.25, 1, 2])
    assert chances(logits, history, repeat_last_n=-1, **penalties) == chances([0.5, -3.25, 1, -0.25])
    assert chances(logits, history, repeat_last_n=0, **penalties) == chances(logits)
    assert list(chances(logits, history, repeat_last_n=3, temperature=0, **penalties)) == [3]


def test_bias_comes_before_penalties_and_a_ban_beats_it():
    assert chances([1, 1], [0], logit_bias={0: 3}, repeat_penalty=2) == chances([2, 1])
    for top_k in (0, 2):
        assert list(chances([9, 8, 1], banned=[0], logit_bias={0: 99, 1: -math.inf}, top_k=top_k)) == [2]


@pytest.mark.filterwarnings("error")
def test_extreme_settings_still_give_an_allowed_token():
    rng = random.Random(0)
    extremes = {
        "temperature": [0, 5e-324, 1, 1e38],
        "top_k": [-1, 1, 2, 10**30],
        "top_p": [0, 1e-30, 1 - 1e-16, 1],
        "min_p": [0, 1e-300, 1],
        "typical_p": [0, 0.5, 1 - 1e-16, 1],
        "repeat_penalty": [1e-38, 1, 1e38],
        "repeat_last_n": [-1, 1, 10**30],
        "frequency_penalty": [-3e38, 0, 3e38],
        "logit_bias": [{}, {1: 3e38}, {1: -math.inf}],
        "seed": [0, 2**64 - 1],
    }
    for _ in range(1000):
        logits = np.array(rng.choices([-3e38, -50, 0, 1, 3e38], k=5), np.float32)
        settings = {name: rng.choice(values) for name, values in extremes.items()}
        assert sampler_for(logits, [0], **settings).sample(logits, rng.choices(range(5), k=rng.randrange(5))) > 0


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-0.1, math.nan, math.inf, "1", None, True]),
        ("top_k", [-2, 1.5]),
        ("top_p", [-0.1, 1.1, math.nan]),
        ("min_p", [-0.1, 2]),
        ("typical_p", [-1, math.nan]),
        ("repeat_penalty", [0, -1, math.inf]),
        ("repeat_last_n", [-2]),
        ("frequency_penalty", [math.nan]),
        ("presence_penalty", [-math.inf]),
        ("logit_bias", [{-1: 0}, {"1": 0}, {1: math.nan}, {1: math.inf}, [1]]),
        ("seed", [-2, 2**64, 0.5]),
    ],
)
def test_bad_settings_are_refused(name, values):
    for value in values:
        with pytest.raises(HybridError, match=f"^{name} "):
            Sampling(**{name: value})


def test_bad_ids_and_logits_are_refused():
    with pytest.raises(HybridError, match=r"token 2: .* 0 to 1"):
        chances([0, 0], logit_bias={2: 1})
    with pytest.raises(HybridError, match="Every token is banned"):
        chances([0, 0], banned=[0, 1])
    for logits in ([0, math.nan, 1], [0, math.inf], [-math.inf] * 2):
        with pytest.raises(HybridError, match="best logit"):
            chances(logits)
