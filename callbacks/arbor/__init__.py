"""ARBOR: online process rewards from a reusable memory of rubrics (arXiv 2606.03239). Start reading at callback.py."""

from .callback import ArborBufferCallback
from .memory import Memory, MemoryRules

__all__ = ["ArborBufferCallback", "Memory", "MemoryRules"]
