"""Loss scaling, which keeps small gradients from vanishing in float16."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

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

    def scaled(self, loss: Tensor) -> Tensor:
        return loss * self.value if self.enabled else loss

    def overflowed(self, gradients: Sequence[Tensor]) -> bool:
        """If so, and a lower scale may help, it lowers the scale. If not, it unscales the gradients in place."""
        if not (self.enabled and gradients):
            return False
        torch._foreach_div_(list(gradients), self.value)
        if not torch.nn.utils.get_total_norm(gradients).isfinite() and self.value > _LEAST:
            self.value, self.clean_steps = self.value / 4, 0
            return True
        self.clean_steps += 1
        if self.clean_steps == _GROWTH_INTERVAL:
            self.value, self.clean_steps = self.value * 2, 0
        return False
