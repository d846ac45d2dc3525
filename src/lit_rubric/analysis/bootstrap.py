"""The paired bootstrap over prompts."""

import numpy as np
from scipy.special import ndtr, stdtrit

from ..types import Floats
from .tally import metrics

RESAMPLES, CONFIDENCE = 2000, 0.95


class Bootstrap:
    """One set of resamples serves every run and step, which is what pairs them."""

    def __init__(self, prompts: int) -> None:
        draws = np.random.default_rng(0).multinomial(prompts, np.full(prompts, 1 / prompts), RESAMPLES)
        self._draws = draws.astype(np.float64)
        # Plain percentiles are too close together on few prompts: these are Hesterberg's expanded ones.
        freedom = np.float64(prompts - 1 or np.nan)
        self._tail = float(ndtr(np.sqrt(prompts / freedom) * stdtrit(freedom, (1 - CONFIDENCE) / 2)))

    def metrics(self, tallies: Floats) -> dict[str, Floats]:
        """From [steps, prompts, the tally's columns] to each metric as [resamples, steps]."""
        return metrics(np.tensordot(self._draws, tallies, (1, 1)))

    def means(self, values: Floats) -> Floats:
        """From [steps, prompts], with NaN for what is unknown, to [resamples, steps]."""
        totals = self._draws @ np.nan_to_num(values).T
        counts = self._draws @ np.isfinite(values).T
        with np.errstate(invalid="ignore"):
            return totals / counts

    def interval(self, resampled: Floats) -> tuple[float, float]:
        """Of one metric's [resamples]. A resample that drew only ungraded prompts is NaN, and is left out."""
        known = resampled[~np.isnan(resampled)]
        if not known.size or np.isnan(self._tail):
            return np.nan, np.nan
        low, high = np.quantile(known, [self._tail, 1 - self._tail])
        return float(low), float(high)
