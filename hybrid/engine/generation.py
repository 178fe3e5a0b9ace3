"""Generation, as a stream of tokens."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from hybrid.engine.sampling import Sampler, Sampling
from hybrid.engine.session import Session, prompt_tokens
from hybrid.engine.timings import Timings
from hybrid.kernels.interface import Floats
from hybrid.model.options import check_count
from hybrid.report import progress
from hybrid.text.stream import TextStream
from hybrid.text.tokenizer import Tokenizer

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
        prompt: str | Sequence[int],
        max_tokens: int | None,
        sampling: Sampling,
        stop: Sequence[str],
        ignore_eos: bool,
    ) -> None:
        if max_tokens is not None:
            check_count("The number of tokens to generate", max_tokens, 0, 1 << 62)
        self.prompt_tokens = prompt_tokens(session.model, tokenizer, prompt, spare=0 if max_tokens == 0 else 1)
        self.tokens: list[int] = []
        self.text = ""
        self.finish_reason: str | None = None
        self._session, self._end_ids = session, tokenizer.end_ids
        self._sampler = Sampler(sampling, session.model.vocabulary, tokenizer.end_ids if ignore_eos else ())
        self.seed = self._sampler.seed
        self._stream = TextStream(tokenizer, stop, at_start=not any(map(tokenizer.piece, self.prompt_tokens)))
        self._timings = Timings()
        room = session.model.context - len(self.prompt_tokens)
        self._steps = self._run(room if max_tokens is None else min(max_tokens, room))

    def __next__(self) -> Token:
        return next(self._steps)

    @property
    def timings(self) -> dict[str, float]:
        """So far, with llama.cpp's field names."""
        return self._timings.report()

    def _run(self, limit: int) -> Iterator[Token]:
        history, timings = list(self.prompt_tokens), self._timings
        bar = progress("Reading the prompt", len(history)) if len(history) > _LONG_PROMPT else nullcontext()
        with bar as advance, timings.measure("prompt"):
            (logits,), reused = self._session.logits(history, advance=advance)
        timings.tokens |= {"cache": reused, "prompt": len(history) - reused}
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
                (following,), _ = self._session.logits(history)
            timings.tokens["predicted"] += 1
            token = None if last or self._stream.stopped_by is not None else self._sample(following, history)
            if not early:
                yield self._emit(history[-1], text + (self._stream.finish() if token in self._end_ids else ""), logits)
            logits = following
        self.finish_reason = "length" if token is None and self._stream.stopped_by is None else "stop"

    def _emit(self, token: int, text: str, logits: Floats) -> Token:
        self.text += text
        return Token(token, text, logits)

    def _sample(self, logits: Floats, history: list[int]) -> int:
        with self._timings.measure("sample"):
            return self._sampler.sample(logits, history)
