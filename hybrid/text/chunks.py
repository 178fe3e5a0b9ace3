"""A long text as runs of tokens, made as they are needed."""

import re
from collections.abc import Iterator

from hybrid.text.tokenizer import Tokenizer

_PIECE_CHARACTERS = 1 << 15
# No tokenizer joins across the space between two words. For scripts without spaces, a line's start will do.
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])(?= [^\W\d_])")
_LINE_START = re.compile(r"(?<=\S\n)(?=[^\W\d_])")


def token_pieces(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """The tokens of plain text, BOS included, a bounded number at a time."""
    start = 0
    while start < len(text):
        least = start + _PIECE_CHARACTERS
        cut = _BETWEEN_WORDS.search(text, least, least + _PIECE_CHARACTERS)
        cut = cut or (_BETWEEN_WORDS if tokenizer.adds_space else _LINE_START).search(text, least)
        stop = cut.start() if cut else len(text)
        yield tokenizer.encode(text[start:stop], add_bos=start == 0, parse_special=False)
        start = stop + tokenizer.adds_space  # it puts that space back


def token_chunks(tokenizer: Tokenizer, text: str, length: int) -> Iterator[list[int]]:
    """Whole chunks of `length` tokens. As in llama.cpp, BOS replaces the first of each if the model uses one."""
    bos = tokenizer.encode("")
    waiting: list[int] = []
    for piece in token_pieces(tokenizer, text):
        waiting += piece
        whole = len(waiting) - len(waiting) % length
        for start in range(0, whole, length):
            yield bos + waiting[start + len(bos) : start + length]
        del waiting[:whole]
