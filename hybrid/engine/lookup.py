"""Guessing that a text repeats itself, which needs no second model."""

import numpy as np

_LONGEST_MATCH = 32


def look_up(history: list[int], count: int) -> list[tuple[int, float]]:
    """`count` tokens that followed the longest earlier match of the history's end, each with its log-odds.

    Among equal matches the latest wins. With no match there are no tokens.
    """
    tokens = np.array(history, np.int32)
    ends, length = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    if not len(ends):
        return []
    while length < _LONGEST_MATCH:
        longer = ends[(ends >= length) & (tokens[ends - length] == tokens[-1 - length])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    following = history[ends[-1] + 1 :]  # a copy that catches up with the end goes round again
    # A match of one token is right about one time in five, and each token that is right lengthens the match.
    odds = 1.5 * np.log(np.minimum(length + np.arange(count), _LONGEST_MATCH)) - 1.4
    return [(following[index % len(following)], float(odds[index])) for index in range(count)]
