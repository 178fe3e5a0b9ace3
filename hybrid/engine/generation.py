"""Generation, as a stream of tokens."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from hybrid.engine.sampling import Sampler
from hybrid.engine.session import Session
from hybrid.engine.timings import Timings
from hybrid.kernels.arithmetic import round_up
from hybrid.kernels.interface import Floats
from hybrid.report import progress
from hybrid.text.stream import TextStream
from hybrid.text.tokenizer import Tokenizer

MAX_TOKENS = 1 << 62
_LONG_PROMPT = 128


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # what this token makes certain: whole characters, and no part of a stop string
    logits: Floats = field(repr=False, compare=False)  # that it was drawn from, before any sampler


class Generation(Iterator[Token]):
    """An iterator of `Token`s, made by `Model.generate`. The token that ends the text is not among them.

    `finish_reason` is None until the end. Then it is "stop" after an end token or a stop string, or
    "length" at the token limit or the end of the context.
    """

    def __init__(
        self,
        session: Session,
        tokenizer: Tokenizer,
        history: list[int],
        max_tokens: int | None,
        sampler: Sampler,
        stop: Sequence[str],
        keep: int | None = None,
        timings: Timings | None = None,
    ) -> None:
        """`history` is checked ids, and grows with each token drawn. With `keep` it may outgrow the context."""
        self.prompt_tokens = list(history)
        self.tokens: list[int] = []
        self.text = ""
        self.finish_reason: str | None = None
        self.seed = sampler.seed
        self._session, self._end_ids, self._sampler, self._keep = session, tokenizer.end_ids, sampler, keep
        self._stream = TextStream(tokenizer, stop, at_start=not any(map(tokenizer.piece, history)))
        self._timings = timings or Timings()
        room = session.model.context - len(history) if keep is None else MAX_TOKENS
        self._steps = self._run(history, room if max_tokens is None else min(max_tokens, room))

    def __next__(self) -> Token:
        return next(self._steps)

    @property
    def timings(self) -> dict[str, float]:
        """So far, with llama.cpp's field names."""
        return self._timings.report()

    def _run(self, history: list[int], limit: int) -> Iterator[Token]:
        timings, prompt = self._timings, self._visible(history)
        bar = progress("Reading the prompt", len(prompt)) if len(prompt) > _LONG_PROMPT else nullcontext()
        # A bar would wipe the line of text that an earlier turn has left unfinished.
        with nullcontext() if timings.tokens["prompt"] else bar as advance, timings.measure("prompt"):
            (logits,), reused = self._session.logits(prompt, advance=advance)
        timings.tokens["cache"] += reused
        timings.tokens["prompt"] += len(prompt) - reused
        token = self._sample(logits, history) if limit else None
        while token is not None and token not in self._end_ids:
            history.append(token)
            self.tokens.append(token)
            last, text = len(self.tokens) == limit, self._stream.push(token)
            if last:
                text += self._stream.finish()
            # Text that is held back must go out with the last token, so then we first look whether this is it.
            early = not self._stream.holds_text
            if early:
                yield self._emit(token, text, logits)
            # The last token gets its pass too, so n tokens cost n passes and the cache is ready to go on.
            with timings.measure("predicted"):
                (following,), _ = self._session.logits(self._visible(history))
            timings.tokens["predicted"] += 1
            token = None if last or self._stream.stopped_by is not None else self._sample(following, history)
            if not early:
                yield self._emit(history[-1], text + (self._stream.finish() if token in self._end_ids else ""), logits)
            logits = following
        history += [] if token is None else [token]
        self.finish_reason = "length" if token is None and self._stream.stopped_by is None else "stop"

    def _visible(self, history: list[int]) -> list[int]:
        """Each time the context is full, it loses the older half of what follows the first `keep` tokens."""
        context, keep = self._session.model.context, self._keep
        if keep is None or len(history) <= context:
            return history
        return history[:keep] + history[keep + round_up(len(history) - context, max((context - keep) // 2, 1)) :]

    def _emit(self, token: int, text: str, logits: Floats) -> Token:
        self.text += text
        return Token(token, text, logits)

    def _sample(self, logits: Floats, history: list[int]) -> int:
        with self._timings.measure("sample"):
            return self._sampler.sample(logits, history)
