"""Where files that outlive a run are kept."""

import os
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    """`$LIT_RUBRIC_CACHE`, or else the platform's cache folder. It may not exist yet."""
    return Path(os.environ.get("LIT_RUBRIC_CACHE") or platformdirs.user_cache_dir("lit-rubric")).expanduser()
