"""torch.compile for functions of a run of tokens, whose length changes from call to call."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def over_tokens(function: Callable[..., T], compile: bool) -> Callable[..., T]:
    """Compiles once for every length, and for every layer. Tensor arguments have the tokens on their first axis."""
    if not compile:
        return function
    compiled = torch.compile(function)

    def call(*arguments: Any) -> T:
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled(*arguments)

    return call
