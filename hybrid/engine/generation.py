"""Generation, as a stream of tokens."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

from hybrid.engine.drafter import Drafter
from hybrid.engine.sampling import Sampler
from hybrid.engine.session import Session
from hybrid.engine.timings import Timings
from hybrid.errors import HybridError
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
        drafter: Drafter | None = None,
    ) -> None:
        """`history` is checked ids, and grows with each token drawn. With `keep` it may outgrow the context."""
        self.prompt_tokens = list(history)
        self.tokens: list[int] = []
        self.text = ""
        self.finish_reason: str | None = None
        self.seed = sampler.seed
        self._session, self._end_ids, self._sampler, self._keep = session, tokenizer.end_ids, sampler, keep
        self._stream = TextStream(tokenizer, stop, at_start=not any(map(tokenizer.piece, history)))
        self._timings, self._drafter = timings or Timings(), drafter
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
        passes = self._passes(history, len(history) + limit)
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
            # The last token goes through the model too, so a rate is true and the cache is ready to go on.
            following = next(passes)
            timings.tokens["predicted"] += 1
            token = None if last or self._stream.stopped_by is not None else self._sample(following, history)
            if not early:
                yield self._emit(history[-1], text + (self._stream.finish() if token in self._end_ids else ""), logits)
            logits = following
        history += [] if token is None else [token]
        self.finish_reason = "length" if token is None and self._stream.stopped_by is None else "stop"

    def _passes(self, history: list[int], end: int) -> Iterator[Floats]:
        """The logits that follow `history`, each time it has grown by a token. It grows to `end` at most."""
        timings, drafter = self._timings, self._drafter
        while True:
            visible, start, draft = self._visible(history), len(history), []
            if drafter and self._stream.stopped_by is None:
                room = min(end - start, self._session.model.context - len(visible))
                with timings.measure("draft"):
                    draft = drafter.propose(history, self._sampler, room, visible)
            before = timings.seconds["verify"]
            with timings.measure("verify"):
                rows = self._verify(visible, draft)
            seconds = timings.seconds["verify"] - before
            timings.tokens["draft"] += len(draft)
            yield rows[0]
            for guess, row in zip(draft, rows[1:], strict=False):
                if history[-1] != guess:
                    break
                timings.accepted += 1
                yield row
            if drafter:
                with timings.measure("draft"):
                    drafter.accept(history[start:], seconds)

    def _verify(self, visible: list[int], draft: list[int]) -> Floats:
        if draft:
            # A token that would never be drawn must not end the text by overflowing. A real fault comes again.
            with suppress(HybridError):
                return self._session.logits(visible + draft, 1 + len(draft))[0]
        return self._session.logits(visible)[0]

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
