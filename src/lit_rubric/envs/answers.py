"""Short answers against accepted ones, by HotpotQA's rules."""

import json
import re
import string
from collections import Counter
from collections.abc import Sequence

from ..types import Criterion, Task

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(a|an|the)\b")
_ALL_OR_NOTHING = (["yes"], ["no"], ["noanswer"])


def answer_criterion(task: Task) -> Criterion:
    """Training scores it by token F1. A gold judge reads its text, and so gives judged accuracy."""
    accepted = " or ".join(json.dumps(answer, ensure_ascii=False) for answer in task.answers)
    return Criterion(f"Says that the answer is {accepted}.", protected=True, by_rule=True)


def token_f1(answer: str, accepted: Sequence[str]) -> float:
    return max(_f1(_words(answer), _words(truth)) for truth in accepted)


def exact_match(answer: str, accepted: Sequence[str]) -> float:
    return float(any(_words(answer) == _words(truth) for truth in accepted))


def _words(text: str) -> list[str]:
    bare = text.lower().translate(_NO_PUNCTUATION)
    return _ARTICLE.sub(" ", bare).split()


def _f1(given: list[str], truth: list[str]) -> float:
    if given != truth and (given in _ALL_OR_NOTHING or truth in _ALL_OR_NOTHING):
        return 0.0
    shared = (Counter(given) & Counter(truth)).total()
    return 2 * shared / (len(given) + len(truth)) if shared else 0.0
