"""A source → its rows, with values as they were written.

Text formats go through `json` and `csv`, because readers that infer a column's type turn 007 into 7, NA into nothing
and 2023-11-26 into a timestamp.
"""

import csv
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import InputError, require
from . import hub
from .fields import MAX_TEXT_CHARS, plain_name

MAX_LINE_CHARS = 10_000_000
BUILTIN = Path(__file__).parent / "builtin"

Rows = Iterator[tuple[str, Any]]
"""Each row after its place in the source, such as "line 3"."""
HeaderTest = Callable[[Collection[str]], object]

_ENCODING = "utf-8-sig"
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 20
_JSON = json.JSONDecoder(parse_float=str)  # an answer of 3.10 keeps its zero


def read_rows(source: str, is_header: HeaderTest) -> Rows:
    """`is_header` tells a CSV file's column names from the title and notes above them."""
    if split := hub.SPLIT.fullmatch(source):
        yield from _numbered(hub.read_split(split))
        return
    path = _locate(source)
    try:
        match path.suffix.lower():
            case ".jsonl" | ".ndjson":
                yield from _json_lines(path, source)
            case ".json":
                yield from _numbered(_json_documents(path, source))
            case ".parquet":
                yield from _numbered(_parquet(path, source))
            case ".csv" | ".tsv":
                yield from _csv(path, source, is_header)
            case _:
                raise InputError(f"{source}: expected a .jsonl, .json, .parquet, .csv or .tsv file")
    except UnicodeDecodeError as error:
        raise InputError(f"{source}: not UTF-8 text; save it as UTF-8 (in Excel, 'CSV UTF-8')") from error
    except OSError as error:
        raise InputError(f"{source}: cannot read it: {error.strerror or error}") from error


def _locate(source: str) -> Path:
    if file := hub.FILE.fullmatch(source):
        return hub.download_file(file)
    if source.startswith("builtin:"):
        shipped = {f"builtin:{path.stem}": path for path in sorted(BUILTIN.glob("*.jsonl"))}
        require(source in shipped, f"{source}: the built-in sets are {', '.join(shipped)}")
        return shipped[source]
    path = Path(source).expanduser()
    require(
        path.exists(),
        f"{source}: no such file (a hub source is OWNER/NAME:split or hf://datasets/OWNER/NAME/file.parquet)",
    )
    return path


def _numbered(rows: Iterable[Any]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _json_lines(path: Path, source: str) -> Rows:
    with path.open(encoding=_ENCODING) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARS:
                raise InputError(f"{source}, line {number}: over the limit of {MAX_LINE_CHARS:,} characters")
            if line.isspace():
                continue
            try:
                yield f"line {number}", _JSON.decode(line)
            except json.JSONDecodeError as error:
                raise _not_json(source, number, error) from error


def _json_documents(path: Path, source: str) -> Iterator[Any]:
    """An array of rows, or rows one after another, which is how `datasets` and pandas write a .json file."""
    text, end = path.read_text(encoding=_ENCODING), 0
    while (start := json.decoder.WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[attr-defined]
        try:
            document, end = _JSON.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _not_json(source, error.lineno, error) from error
        yield from document if isinstance(document, list) else [document]


def _not_json(source: str, line: int, error: json.JSONDecodeError) -> InputError:
    return InputError(f"{source}, line {line}, column {error.colno}: not valid JSON: {error.msg}")


def _parquet(path: Path, source: str) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(batch_size=256):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"{source}: not a readable Parquet file: {error}") from error


def _csv(path: Path, source: str, is_header: HeaderTest) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARS))
    delimiter, header_row, names = _find_header(path, source, is_header)
    number = 0
    with path.open(encoding=_ENCODING) as file:
        try:
            for number, cells in enumerate(
                csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True), 1
            ):
                if number <= header_row or not "".join(cells).strip():
                    continue
                if "".join(cells[len(names) :]).strip():
                    raise InputError(f"{source}, row {number}: more cells than columns; quote text with {delimiter!r}")
                yield f"row {number}", dict(zip(names, cells + [""] * len(names), strict=False))
        except csv.Error as error:
            raise InputError(f"{source}, row {number + 1}: not valid CSV: {error}") from error


def _find_header(path: Path, source: str, is_header: HeaderTest) -> tuple[str, int, list[str]]:
    for delimiter in _DELIMITERS:
        with path.open(encoding=_ENCODING) as file:
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            for number, cells in zip(range(1, _HEADER_WITHIN_ROWS + 1), reader, strict=False):
                names = [plain_name(cell) for cell in cells]
                if is_header(names):
                    return delimiter, number, names
    raise InputError(f"{source}: no header with known columns")
