"""Loss scaling, which keeps small gradients from vanishing in float16."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_FIRST, _LEAST = 2.0**16, 2.0**-10
_GROWTH_INTERVAL = 50


@dataclass
class LossScale:
    """As torch's GradScaler, but a batch that overflows is computed again and not skipped: its grades were paid for."""

    enabled: bool
    value: float = _FIRST
    clean_steps: int = 0

    def state_dict(self) -> dict[str, float]:
        return {"value": self.value, "clean_steps": self.clean_steps}

    def backward(self, model: Any, scaled_backward: Callable[[float], T]) -> T:
        """Leaves the unscaled gradient on the model, finite if any scale allows. The function takes the scale."""
        if not self.enabled:
            model.zero_grad()
            return scaled_backward(1.0)
        scale = self.value
        while scale >= _LEAST:
            model.zero_grad()
            result = scaled_backward(scale)
            grads = [weight.grad for weight in model.parameters() if weight.grad is not None]
            if not grads:
                return result
            torch._foreach_div_(grads, scale)
            if torch.nn.utils.get_total_norm(grads).isfinite():
                self._succeeded_at(scale)
                return result
            scale /= 4
        return result

    def _succeeded_at(self, scale: float) -> None:
        self.clean_steps = self.clean_steps + 1 if scale == self.value else 0
        self.value = scale
        if self.clean_steps == _GROWTH_INTERVAL:
            self.value = scale * 2
            self.clean_steps = 0
