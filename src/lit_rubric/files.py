"""Writing files so that they appear whole or not at all, and where those that outlive a run are kept."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import platformdirs


def cache_root() -> Path:
    """`$LIT_RUBRIC_CACHE`, or else the platform's cache folder. It may not exist yet."""
    return Path(os.environ.get("LIT_RUBRIC_CACHE") or platformdirs.user_cache_dir("lit-rubric")).expanduser()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, as a file or a folder, which then takes the place of `path`. A failure leaves no draft.

    Where the folder exists, its files are replaced one by one: it may be a mount point, or hold other files.
    """
    into_folder = path.is_dir()
    home = path if into_folder else path.parent
    draft = home / f".draft-{uuid.uuid4().hex}"
    try:
        with _naming(path):
            home.mkdir(parents=True, exist_ok=True)
            yield draft
            if into_folder:
                for file in draft.iterdir():
                    file.replace(path / file.name)
            else:
                draft.replace(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with contextlib.suppress(OSError):
            draft.unlink()


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def append_line(path: Path, row: Mapping[str, Any]) -> None:
    with _naming(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A last line that a crash cut short is not a row."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def spreadsheet_text(text: str) -> str:
    """A cell that a spreadsheet would run as a formula gets an apostrophe before it. A plain number stays one."""
    is_a_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[-+]\d+(\.\d+)?", text)
    return f"'{text}" if is_a_formula else text


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A failed write names no file, and a failed draft the wrong one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
