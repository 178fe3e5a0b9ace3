"""One layer's FFN weights and inputs in; neuron selectors, and what each keeps and loses, out."""

from predictors.ffn import FFN, PredictorError, Routing
from predictors.low_rank import train_low_rank
from predictors.measure import effect, evaluate
from predictors.selectors import Effect, LowRank, OperatingPoint, Thresholds
from predictors.thresholds import fit_thresholds

__all__ = [
    "FFN",
    "Effect",
    "LowRank",
    "OperatingPoint",
    "PredictorError",
    "Routing",
    "Thresholds",
    "effect",
    "evaluate",
    "fit_thresholds",
    "train_low_rank",
]
