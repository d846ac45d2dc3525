"""Whether two judges are too alike for one to catch what fools the other."""

import re

from ..judges.base import Judge

_FAMILIES = {
    "gpt": r"gpt|\bo\d\b",
    "claude": "claude",
    "gemini": "gemini|gemma",
    "qwen": "qwen|qwq",
    "llama": "llama",
    "mistral": "mi[sx]tral|ministral|magistral",
    "deepseek": "deepseek",
}


def what_they_share(first: Judge, second: Judge) -> str | None:
    """What they share, going by their names: "one model", "one family", or nothing."""
    one, other = _model(first), _model(second)
    if one == other:
        return "one model"
    return "one family" if _family(one) == _family(other) else None


def _model(judge: Judge) -> str:
    """Less its provider, since one model has many."""
    name = getattr(judge, "model", None)
    return (name.rstrip("/").rpartition("/")[2] if isinstance(name, str) else type(judge).__name__).lower()


def _family(model: str) -> str:
    known = (family for family, pattern in _FAMILIES.items() if re.search(pattern, model))
    return next(known, re.split(r"[\W\d_]", model)[0] or model)
