"""Says when a provider stops serving a model, while there is time to move."""

from collections.abc import Iterable, Iterator
from datetime import date, timedelta

from . import worker
from .client import LLM

_NEAR = timedelta(days=60)


def retirement_warnings(llms: Iterable[LLM]) -> Iterator[str]:
    """One for each model whose date is near or past, however many clients share it."""
    today = date.today()
    for model in dict.fromkeys(llm.model for llm in llms):
        retirement = worker.retirement(model).result()
        if retirement is None or retirement.day - today > _NEAR:
            continue
        verb = "retired" if retirement.day < today else "retires"
        successor = f", which names {retirement.successor} as its successor" if retirement.successor else ""
        yield (
            f"{model} {verb} on {retirement.day}, by litellm's table{successor}. "
            "A run that has begun needs --model.fork true to change models."
        )
