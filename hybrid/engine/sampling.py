"""Choosing the next token, with llama.cpp's samplers and the same result on every machine.

Probabilities are integer weights, so their sums do not depend on order, and they come from our own
exponential, so they do not depend on the platform's. Candidates stay in order of id throughout.
"""

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from hybrid.errors import HybridError

Integers = NDArray[np.int64]
Gaps = NDArray[np.float64]
"""How far each candidate's logit lies below the best one."""

_UINT64_MAX = 2**64 - 1
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_BEST_WEIGHT = 2**40  # leaves room in int64 for the sum over 8 million tokens
_MAX_GAP = 32  # the weight is 0 well before this
_STEPS = 2**20  # gaps are rounded to 1 / _STEPS
_FINE_BITS = 12


@dataclass(frozen=True)
class Sampling:
    """Sampler settings, with llama.cpp's defaults and meanings.

    The order is logit bias, penalties, top-k, typical, top-p, min-p, temperature.
    """

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    seed: int | None = None

    def __post_init__(self) -> None:
        big = _FLOAT32_MAX
        self._check("temperature", float, 0, big, "a finite number, 0 (greedy) or more")
        self._check("top_k", int, -1, math.inf, "a whole number above 0, or 0 or -1 for no limit")
        for name in ("top_p", "min_p", "typical_p"):
            self._check(name, float, 0, 1, "a number from 0 to 1")
        self._check("repeat_penalty", float, 1 / big, big, "a finite number above 0 (1 is no penalty)")
        self._check("repeat_last_n", int, -1, math.inf, "a whole number, 0 or more, or -1 for all tokens")
        for name in ("frequency_penalty", "presence_penalty"):
            self._check(name, float, -big, big, "a finite number")
        if self.seed is not None:
            self._check("seed", int, -1, _UINT64_MAX, "a whole number from 0 to 2^64 - 1, or -1 for a fresh seed")
        if not isinstance(self.logit_bias, Mapping):
            raise HybridError(f"logit_bias must map token ids to numbers, but it is {self.logit_bias!r}.")
        for token, bias in self.logit_bias.items():
            if not _within(token, int, 0, math.inf) or not (_within(bias, float, -big, big) or bias == -math.inf):
                raise HybridError(
                    f"logit_bias has {token!r}: {bias!r}. Give a token id and a finite number, or -inf to ban it."
                )
        object.__setattr__(self, "logit_bias", {int(token): float(bias) for token, bias in self.logit_bias.items()})

    def _check(self, name: str, kind: type, low: float, high: float, wanted: str) -> None:
        value = getattr(self, name)
        if not _within(value, kind, low, high):
            raise HybridError(f"{name} must be {wanted}, but it is {value!r}.")
        object.__setattr__(self, name, kind(value))  # a NumPy scalar would bring its own precision


def _within(value: float, kind: type, low: float, high: float) -> bool:
    if isinstance(value, np.generic):
        value = value.item()
    right_kind = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    return right_kind and low <= value <= high


class Sampler:
    """Draws tokens. It holds no state, so any position can be sampled again, or out of turn."""

    def __init__(
        self, settings: Sampling, vocabulary_size: int, banned: Iterable[int] = (), unpenalised: Iterable[int] = ()
    ) -> None:
        self.settings, self._unpenalised = settings, tuple(unpenalised)
        self.seed = int.from_bytes(os.urandom(4)) >> 1 if settings.seed is None or settings.seed < 0 else settings.seed
        biases = {**settings.logit_bias, **dict.fromkeys(banned, -math.inf)}
        for token in biases:
            if not 0 <= token < vocabulary_size:
                raise HybridError(f"Cannot bias or ban token {token}: this model's ids are 0 to {vocabulary_size - 1}.")
        self._biased_ids = np.array(list(biases), np.int64)
        self._biases = np.array(list(biases.values()), np.float64)
        self.banned = self._biased_ids[np.isinf(self._biases)]
        if len(self.banned) == vocabulary_size:
            raise HybridError("Every token is banned. Remove a logit bias of -inf.")
        self._penalises = settings.repeat_last_n != 0 and (
            settings.repeat_penalty != 1 or settings.frequency_penalty != 0 or settings.presence_penalty != 0
        )

    def sample(self, logits: NDArray[np.float32], history: Sequence[int]) -> int:
        """The token that follows `history` (the prompt and the reply so far), from float32 [vocabulary]."""
        ids, weights = self.candidates(logits, history)
        if len(ids) == 1:
            return int(ids[0])
        running = weights.cumsum()
        target = _random_bits(self.seed, len(history)) * int(running[-1]) >> 64
        return int(ids[running.searchsorted(target, side="right")])

    def candidates(self, logits: NDArray[np.float32], history: Sequence[int]) -> tuple[Integers, Integers]:
        """The ids that pass every filter, ascending, and weights in proportion to their chances."""
        settings = self.settings
        logits = self._adjusted(logits, history)
        best = int(logits.argmax())  # a NaN wins, so one check finds it
        if not math.isfinite(logits[best]):
            raise HybridError(f"Cannot sample: the best logit is {logits[best]}. The model file may be damaged.")
        # Only the typical filter can drop the best token.
        if settings.top_k == 1 or (settings.temperature == 0 and settings.typical_p == 1):
            return np.array([best]), np.array([_BEST_WEIGHT])

        ids = _top_k(logits, settings.top_k)
        gaps = float(logits[best]) - logits[ids].astype(np.float64)
        if settings.typical_p < 1:
            keep = _typical(gaps, settings.typical_p)
            ids, gaps = ids[keep], gaps[keep] - gaps[keep].min()
        if settings.temperature == 0:
            return ids[[gaps.argmin()]], np.array([_BEST_WEIGHT])
        if settings.top_p < 1 or settings.min_p > 0:
            keep = _likely(gaps, settings.top_p, settings.min_p)
            ids, gaps = ids[keep], gaps[keep]
        return ids, _weights(gaps, settings.temperature)

    def _adjusted(self, logits: NDArray[np.float32], history: Sequence[int]) -> NDArray[np.float32]:
        """The logits after biases and penalties; a copy if there are any."""
        if not (self._penalises or len(self._biases)):
            return logits
        settings = self.settings
        logits = logits.copy()
        logits[self._biased_ids] = _saturated(logits[self._biased_ids] + self._biases)
        if self._penalises:
            seen = Counter(history if settings.repeat_last_n < 0 else history[-settings.repeat_last_n :])
            for token in self._unpenalised:
                del seen[token]
            ids, counts = np.fromiter(seen, np.int64), np.fromiter(seen.values(), np.float64)
            values = logits[ids].astype(np.float64)
            values = np.where(values > 0, values / settings.repeat_penalty, values * settings.repeat_penalty)
            logits[ids] = _saturated(values - (counts * settings.frequency_penalty + settings.presence_penalty))
        return logits


def log_probabilities(logits: NDArray[np.float32], token: int, top: int) -> list[tuple[int, float]]:
    """Ids with their log probabilities before any sampler: `token`, and then the `top` best, best first."""
    gaps = float(logits.max()) - logits.astype(np.float64)
    log_total = math.log(int(_weights(gaps).sum()) / _BEST_WEIGHT)
    best = _top_k(logits, top) if top else np.arange(0)
    ids = [token, *best[gaps[best].argsort(kind="stable")].tolist()]
    # Rounding to float32 hides the last bit of the logarithm, which is the platform's.
    return list(zip(ids, (0.0 - gaps[ids] - log_total).astype(np.float32).tolist(), strict=True))


def _saturated(values: NDArray[np.floating]) -> NDArray[np.floating]:
    """Keep finite values finite in float32."""
    return np.where(np.isinf(values), values, np.minimum(np.maximum(values, -_FLOAT32_MAX), _FLOAT32_MAX))


def _top_k(logits: NDArray[np.float32], k: int) -> Integers:
    """The ids of the k best logits, ascending and without the banned ones."""
    if not 0 < k < len(logits):
        return (logits > -np.inf).nonzero()[0]
    # The k-th best of some groups' maxima is a floor that few logits pass, and costs far less than a partition.
    groups = min(max(1024, 4 * k), len(logits))
    maxima = logits[: len(logits) // groups * groups].reshape(-1, groups).max(axis=0)
    maxima.partition(groups - k)
    ids = (logits >= max(maxima[groups - k], -_FLOAT32_MAX)).nonzero()[0]
    if len(ids) > k:
        ids = ids[(-logits[ids]).argsort(kind="stable")[:k]]
        ids.sort()
    return ids


def _typical(gaps: Gaps, share: float) -> Integers:
    """Positions, ascending, of the tokens whose surprise is nearest the entropy and that hold over `share`."""
    weights = _weights(gaps)
    total = int(weights.sum())
    # Surprise and entropy both hold the log of the total, which cancels and leaves a gap and the mean gap.
    mean_gap = int((weights * gaps).astype(np.int64).sum()) / total
    order = np.abs(gaps - mean_gap).argsort(kind="stable")
    return np.sort(order[: weights[order].cumsum().searchsorted(int(share * total), side="right") + 1])


def _likely(gaps: Gaps, top_p: float, min_p: float) -> Integers:
    """Positions, ascending, of the tokens that pass top-p and then min-p."""
    weights = _weights(gaps)
    floor = int(min_p * _BEST_WEIGHT)
    if top_p == 1:
        return (weights >= floor).nonzero()[0]
    # Both filters keep a run of the best tokens, so only those above a floor need sorting.
    # The tokens below this one hold less than 1 - top_p, all together.
    total = int(weights.sum())
    needed = math.ceil(top_p * total)
    kept = (weights >= max(floor, (total - needed) // len(weights))).nonzero()[0]
    order = kept[gaps[kept].argsort(kind="stable")]
    return np.sort(order[: weights[order].cumsum().searchsorted(needed) + 1])


def _decay(x: Gaps) -> Gaps:
    """exp(-x) for x up to _MAX_GAP, from + * / alone: a series for x / 256, squared eight times."""
    result = np.ones_like(x)
    for term in range(10, 0, -1):
        result = 1 + result * x / (-256 * term)
    for _ in range(8):
        result = result * result
    return result


_COARSE = _decay(np.arange(0, _MAX_GAP * _STEPS + 1, 1 << _FINE_BITS) / _STEPS) * _BEST_WEIGHT
_FINE = _decay(np.arange(1 << _FINE_BITS) / _STEPS)


def _weights(gaps: Gaps, temperature: float = 1.0) -> Integers:
    """exp(-gap / temperature), in units of 1 / _BEST_WEIGHT."""
    # In place, because on a whole vocabulary new arrays cost more than the arithmetic.
    scratch = np.minimum(gaps, _MAX_GAP * temperature)
    scratch /= temperature
    scratch *= _STEPS
    steps = np.rint(scratch, out=scratch).astype(np.int64)
    _COARSE.take(steps >> _FINE_BITS, out=scratch, mode="clip")
    steps &= (1 << _FINE_BITS) - 1
    scratch *= _FINE.take(steps)
    return scratch.astype(np.int64)


def _random_bits(seed: int, position: int) -> int:
    """64 bits. The seed is hashed first, so that near seeds do not give shifted copies of one stream."""
    return _splitmix64(_splitmix64(seed, 0), position)


def _splitmix64(state: int, index: int) -> int:
    bits = (state + (index + 1) * 0x9E3779B97F4A7C15) & _UINT64_MAX
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _UINT64_MAX
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _UINT64_MAX
    return bits ^ bits >> 31
