"""Tokens to text as they arrive, in whole characters and cut at a stop string."""

import codecs
from collections.abc import Collection, Sequence

from hybrid.text.tokenizer import Tokenizer


class TextStream:
    """The chunks join to the text of all the tokens, up to the stop string that begins first.

    `at_start` says that no text comes before these tokens, so a space that the tokenizer puts in
    front of a text is dropped, as in `Tokenizer.decode`. Empty stop strings are ignored.
    Control tokens have no text, except those in `shown`.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str] = (), at_start: bool = False, shown: Collection[int] = ()
    ) -> None:
        self.stopped_by: str | None = None
        self._tokenizer, self._shown = tokenizer, shown
        self._stops = sorted(filter(None, [stop] if isinstance(stop, str) else stop), key=len)
        self._drop_space = at_start and tokenizer.adds_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    @property
    def holds_text(self) -> bool:
        """Whether `finish` could give anything."""
        return self.stopped_by is None and bool(self._held or self._decoder.getstate()[0])

    def push(self, token: int) -> str:
        """The text that this token makes certain, which may be none."""
        piece = self._tokenizer.piece(token, token in self._shown)
        if piece and self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        return self._release(self._decoder.decode(piece), final=False)

    def finish(self) -> str:
        """What was held back. It may hold a stop string that was waiting on an earlier, unfinished one."""
        return self._release(self._decoder.decode(b"", final=True), final=True)

    def _release(self, new: str, final: bool) -> str:
        if self.stopped_by is not None:
            return ""
        text, self._held = self._held + new, ""
        for start in range(len(text) if self._stops else 0):
            rest = text[start:]
            self.stopped_by = next((stop for stop in self._stops if rest.startswith(stop)), None)
            if self.stopped_by is not None:
                return text[:start]
            if not final and any(stop.startswith(rest) for stop in self._stops):
                self._held = rest
                return text[:start]
        return text
