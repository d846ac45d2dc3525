"""torch.compile for functions of a run of tokens, whose length changes from call to call."""

import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def over_tokens(function: Callable[..., T], compile: bool, constants: int = 0) -> Callable[..., T]:
    """Compiles once for every length, and for every layer.

    After the first `constants` arguments, each tensor has the tokens on its first axis.
    """
    if not compile:
        return function
    compiled = torch.compile(_with_own_code(function), dynamic=False, fullgraph=True)

    def call(*arguments: Any) -> T:
        for argument in arguments[constants:]:
            if isinstance(argument, torch.Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled(*arguments)

    return call


def _with_own_code(function: Callable[..., T]) -> Callable[..., T]:
    """Dynamo allows a code object eight compilations, which a few policies in one process would use up."""
    return types.FunctionType(function.__code__.replace(), function.__globals__)
