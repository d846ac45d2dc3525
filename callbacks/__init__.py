"""The defenses and the observers. Stack them under `trainer.callbacks`, in any order."""

from .arbor import ArborBufferCallback
from .dropout import RubricDropoutCallback
from .entropy import EntropyMonitor
from .gold import GoldJudgeEvalCallback
from .group_filter import GroupFilterCallback
from .pow3r import Pow3rCallback

__all__ = [
    "ArborBufferCallback",
    "EntropyMonitor",
    "GoldJudgeEvalCallback",
    "GroupFilterCallback",
    "Pow3rCallback",
    "RubricDropoutCallback",
]
