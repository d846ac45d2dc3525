"""When a verdict counts in a response's favour."""

import numpy as np
from numpy.typing import NDArray

from ..types import Floats


def credited(verdicts: Floats, weights: Floats) -> NDArray[np.bool_]:
    """A merit that is met, or a fault that is absent. A fractional verdict counts from one half."""
    credit: NDArray[np.bool_] = (verdicts >= 0.5) != (weights < 0)
    return credit
