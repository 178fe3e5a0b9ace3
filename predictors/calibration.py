"""The held-out split, and thresholds read off a precision-recall curve."""

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import precision_recall_curve
from sklearn.model_selection import GroupShuffleSplit

from predictors.ffn import PredictorError
from predictors.selectors import Floats

MIN_ROWS = 128
_RUN_ROWS = 16
_HELD_OUT_SHARE = 0.125


def split_rows(rows: int, most_held_out: int, seed: int) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    """Ids of the rows to fit on and to hold out. Neighbouring tokens are alike, so they stay together in runs."""
    if rows < MIN_ROWS:
        raise PredictorError(f"{rows} tokens are too few to calibrate on. Give {MIN_ROWS} or more; thousands are best.")
    runs = np.arange(rows) // _RUN_ROWS
    held_out_runs = int(min(rows * _HELD_OUT_SHARE, most_held_out)) // _RUN_ROWS
    return next(GroupShuffleSplit(1, test_size=held_out_runs, random_state=seed).split(runs, groups=runs))


class ScoreCurve:
    """Recall and the share kept, for every threshold on the scores of some (token, neuron) pairs."""

    def __init__(self, scores: Floats, fires: NDArray[np.bool_]) -> None:
        if not np.isfinite(scores).all():
            raise PredictorError("The FFN's activations overflow float32. Check the weights and the inputs' scale.")
        if not fires.any():
            raise PredictorError("No neuron fires on these inputs. Give more text, and the FFN's normalised input.")
        _, recall, self._thresholds = precision_recall_curve(fires, scores)
        self._recall = recall[:-1]
        self._share = 1 - np.searchsorted(np.sort(scores), self._thresholds) / len(scores)

    def threshold_for_recall(self, recall: float) -> float:
        """The highest threshold that recalls this much."""
        return float(self._thresholds[np.flatnonzero(self._recall >= recall)[-1]])

    def threshold_for_share(self, share: float) -> float:
        """The lowest threshold that keeps no more than this."""
        return float(self._thresholds[min(np.count_nonzero(self._share > share), len(self._share) - 1)])


def share_needed(scores: Floats, contributions: Floats) -> float:
    """The share to keep for nearly all of the contributions, averaged over the levels at which predictors are used."""
    fires = contributions > 0
    if not fires.any() or not np.isfinite(scores + contributions).all():
        return 1.0
    levels = np.quantile(scores[fires], [0.05, 0.01, 0.002], weights=contributions[fires], method="inverted_cdf")
    return float((scores >= levels[:, None]).mean())


def check_shares(name: str, values: list[float]) -> None:
    if not values or not all(0 < value <= 1 for value in values):
        raise PredictorError(f"{name} are {values}. Give one or more numbers above 0 and at most 1.")
