"""A run's relative paths start from the folder that it was started in, so a command that reads its config works there.

To rewrite them instead would change the run's identity, and would miss those inside the user's own code.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..run.folder import RunFolder
from .texts import Keys, texts

_CACHE = "LIT_RUBRIC_CACHE"
_MAY_NAME_A_FOLDER = {"name", "adapter", "model", "embedder", "corpus", "train", "val"}


@dataclass(frozen=True)
class Move:
    """From where the user stands to where the command works. Mostly the two are one."""

    start: Path
    workdir: Path

    @classmethod
    def to_run(cls, run: RunFolder, config: dict[str, Any]) -> "Move":
        return cls(Path.cwd(), run.workdir(_relative_paths(config)))

    def make(self) -> None:
        """`main` undoes it."""
        if self.start != self.workdir and os.environ.get(_CACHE):
            os.environ[_CACHE] = str(self.start / Path(os.environ[_CACHE]).expanduser())
        os.chdir(self.workdir)

    def stored(self, path: Path) -> str:
        """A path of the user's, as a config holds it: relative inside the working folder, with which it then moves."""
        whole = Path(os.path.normpath(self.start / path.expanduser()))
        return str(whole.relative_to(self.workdir) if whole.is_relative_to(self.workdir) else whole)

    def kept(self, path: Path) -> Path:
        """A path of the user's, in a form that holds in both folders."""
        return self.shown(Path(self.stored(path))) if self.start != self.workdir else path

    def shown(self, path: Path) -> Path:
        """A path from the working folder, in a form that the user can paste."""
        return path if self.start == self.workdir else self.workdir / path

    def rebased(self, keys: Keys, text: str) -> str:
        """A setting that the user gave for this command. If it is a path, it keeps its meaning."""
        if self.start == self.workdir or not _may_be_a_relative_path(keys, text):
            return text
        exists = os.path.exists(self.start / text)  # noqa: PTH110 (any text may be passed)
        return self.stored(Path(text)) if exists or _is_an_output(keys) else text


def _relative_paths(config: dict[str, Any]) -> Iterator[str]:
    for keys, text in texts(config):
        if keys[-1] == "class_path":
            module = text.partition(".")[0]
            yield from (f"{module}.py", module) if module not in ("lit_rubric", "lightning") else ()
        elif _may_be_a_relative_path(keys, text):
            yield text


def _may_be_a_relative_path(keys: Keys, text: str) -> bool:
    """A bare word is one only under a known name: `--model.schedule cosine` may stand beside a folder cosine/."""
    if text in ("", "null") or text.startswith(("/", "~")) or "://" in text or {"params", "params_for"} & set(keys):
        return False
    has_a_known_name = keys[-1] in _MAY_NAME_A_FOLDER or keys[:2] == ("data", "val") or _is_an_output(keys)
    return has_a_known_name or "/" in text or "." in text


def _is_an_output(keys: Keys) -> bool:
    return keys[-1].endswith(("_dir", "dirpath"))
