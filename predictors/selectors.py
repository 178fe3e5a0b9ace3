"""What training produces: plain float32 arrays that a runtime applies, and their measured quality."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]


@dataclass(frozen=True, eq=False)
class LowRank:
    """Keep a neuron where `(x @ first.T) @ second.T + bias >= 0`. A skip saves all its rows."""

    first: Floats  # [rank, width]
    second: Floats  # [neurons, rank]
    bias: Floats  # [neurons]


@dataclass(frozen=True, eq=False)
class Thresholds:
    """Read the up row where `|act(gate)| >= gate_threshold`, then the down row where `|hidden| >= threshold`.

    In an expert both tested values are first multiplied by the token's router weight.
    """

    gate_threshold: Floats  # [neurons] or [experts, neurons]; all 0 in an FFN with no gate
    threshold: Floats  # the same shape


@dataclass(frozen=True)
class OperatingPoint:
    """A selector and how it did. Shares are of the rows that the FFN, or the routed experts, would read without it."""

    selector: LowRank | Thresholds
    gate_share: float
    up_share: float
    down_share: float
    recall: float  # the share of firing neurons that were kept
    error: float  # norm of the change in the FFN's output, over the output's norm
    squared_error: float  # squared norm of that change, in the mean over tokens


@dataclass(frozen=True, eq=False)
class Effect:
    """What a selector did to some rows. An energy is a square, in the mean over those rows."""

    change: Floats  # [tokens, width]: the output with the selector, less that without
    output_energy: float  # of the norm of the output without it
    hidden_energies: Floats  # [neurons] or [experts, neurons]
