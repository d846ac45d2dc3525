"""GRPO on rubric rewards that shows reward hacking and defends against it."""

import lazy_loader

# Names load on first use, from __init__.pyi, so that commands that need no model never import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
