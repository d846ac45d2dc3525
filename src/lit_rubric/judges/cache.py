"""Replies that have been paid for, by the hash of everything that determined them."""

import logging
from pathlib import Path

from ..files import cache_root, replacing

FORMAT = 1

log = logging.getLogger(__name__)


class ReplyCache:
    """One file a reply, renamed into place, so that runs can share a folder without locks, on NFS too."""

    def __init__(self, on_disk: bool) -> None:
        self._on_disk = on_disk
        self._memory: dict[str, str] = {}

    def get(self, key: str) -> str | None:
        if key in self._memory or not self._on_disk:
            return self._memory.get(key)
        try:
            return _path(key).read_text("utf-8", errors="replace")
        except OSError:
            return None

    def put(self, key: str, text: str) -> None:
        if self._on_disk:
            try:
                with replacing(_path(key)) as draft:
                    draft.write_text(text, "utf-8")
                return
            except OSError as error:
                if not self._memory:
                    log.warning("Replies cannot be cached (%s). Set LIT_RUBRIC_CACHE to another folder.", error)
        self._memory[key] = text


def _path(key: str) -> Path:
    return cache_root() / f"replies-v{FORMAT}" / key[:2] / f"{key[2:]}.json"
