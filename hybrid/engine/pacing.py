"""What a draft costs and how likely it is to be right, both learnt while generating. Neither can change a token."""

import math
from collections import deque
from statistics import median_low

from hybrid.model.description import Description
from hybrid.offline import account

_SAMPLES = 7
_STALE_AFTER = 192  # passes; a width that was timed in a busy moment gets another chance
_FREE_WIDTH = 6  # up to here a dense pass waits for memory, not for arithmetic
_RECORDING = 0.1  # what the first pass of a width costs besides, in plain passes
_BATCHED = 0.12  # what a token costs in a long batch, in passes of its own


class Costs:
    """The seconds of a model's passes and its draft model's, on this machine as it is now. Sequences share one."""

    def __init__(self, model: Description, draft: Description | None, most: int) -> None:
        # Tokens choose different experts or neurons, so a wider pass over a sparse model reads more weights.
        sparse = any(layer.ffn.selector != "none" for layer in model.layers)
        self._widening = [0.3 if sparse else 0.03 if count < _FREE_WIDTH else 0.1 for count in range(most + 1)]
        self._draft_share = 1.2 * _bytes_read(draft) / _bytes_read(model) if draft else 0.0
        self._passes = [deque[float](maxlen=_SAMPLES) for _ in range(most + 1)]
        self._timed_at, self._now = [0] * (most + 1), 0
        self._steps, self._reads = deque[float](maxlen=_SAMPLES), deque[float](maxlen=_SAMPLES)

    def note_pass(self, drafted: int, seconds: float) -> None:
        self._now += 1
        if self._is_stale(drafted):
            self._passes[drafted].clear()
        if self._timed_at[drafted] or not drafted:  # the first pass of a width is slow, since it is recorded
            self._passes[drafted].append(max(seconds, 1e-9))
        self._timed_at[drafted] = self._now

    def note_draft(self, tokens: int, seconds: float) -> None:
        """The draft model has read `tokens` and guessed one."""
        if tokens <= 2:
            self._steps.append(seconds)
        elif tokens >= 16:
            self._reads.append(seconds / tokens)

    def _is_stale(self, drafted: int) -> bool:
        return self._now - self._timed_at[drafted] > _STALE_AFTER

    @property
    def wants_plain_pass(self) -> bool:
        """Everything is weighed against a pass with no draft, so one is timed now and then."""
        return self._is_stale(0) or not self._passes[0]

    def passes(self) -> list[float]:
        """For 0, 1, 2... drafted tokens. A width that has not been timed follows from the narrower ones."""
        costs = [median_low(list(self._passes[0]) or [1.0])]
        for drafted in range(1, len(self._passes)):
            step = max(self._widening[drafted] * costs[0], (costs[-1] - costs[0]) / max(drafted - 1, 1))
            samples = [] if self._is_stale(drafted) else list(self._passes[drafted])
            costs.append((costs[-1] + step + len(samples) * median_low(samples or [0])) / (1 + len(samples)))
        for drafted in reversed(range(len(costs) - 1)):  # a narrower pass that seems slower is noise
            costs[drafted] = min(costs[drafted : drafted + 2])
        unseen = [drafted > 0 and not timed for drafted, timed in enumerate(self._timed_at)]
        return [cost + _RECORDING * costs[0] * new for cost, new in zip(costs, unseen, strict=True)]

    def draft_step(self, plain: float) -> float:
        """One guess of the draft model. Its first two passes are recordings."""
        steps = list(self._steps)
        return median_low(steps) if len(steps) > 2 else min([self._draft_share * plain, *steps])

    def draft_read(self, plain: float) -> float:
        """Each token that the draft model has to catch up on."""
        return min(list(self._reads) or [_BATCHED * self.draft_step(plain)])


def _bytes_read(model: Description) -> float:
    return account.weight_bytes_per_token(model, account.dense_frequencies(model))


class Record:
    """How one source of guesses has fared in one text. Recent guesses count most."""

    def __init__(self, rate: float = 0.5, bias: float = 0.0) -> None:
        self.rate = rate  # the chance of a guess that is not made yet
        self._bias, self._count = bias, 0

    def chance(self, log_odds: float) -> float:
        """That a guess is right if those before it are, given the odds that its source claims."""
        return 1 / (1 + math.exp(-log_odds - self._bias))

    def note(self, log_odds: float, right: bool) -> None:
        step = max(1 / (self._count + 6), 0.04)
        self._count += 1
        self.rate += step * (right - self.rate)
        self._bias += 5 * step * (right - self.chance(log_odds))
