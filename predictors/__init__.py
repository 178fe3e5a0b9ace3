"""One layer's FFN weights and inputs in; neuron selectors, and what each keeps and loses, out."""

from predictors.ffn import FFN, PredictorError, Routing
from predictors.low_rank import train_low_rank
from predictors.measure import evaluate
from predictors.selectors import LowRank, OperatingPoint, Thresholds
from predictors.thresholds import fit_thresholds

__all__ = [
    "FFN",
    "LowRank",
    "OperatingPoint",
    "PredictorError",
    "Routing",
    "Thresholds",
    "evaluate",
    "fit_thresholds",
    "train_low_rank",
]
