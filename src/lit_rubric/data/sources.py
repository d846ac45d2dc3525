"""A source → its rows, with values as they were written.

Text formats go through `json` and `csv`, because readers that infer a column's type turn 007 into 7, NA into nothing
and 2023-11-26 into a timestamp.
"""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from ..errors import InputError, require
from . import hub
from .fields import AMBIGUOUS_NUMBER, WEIGHT_NAMES, plain_name
from .schemas import Schemas

MAX_ROW_CHARS = 10_000_000
BUILTIN = Path(__file__).parent / "builtin"

Rows = Iterator[tuple[str, Any]]
"""Each row after the words that locate it, such as "train.jsonl, line 3"."""

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
_ENCODING = "utf-8-sig"
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 20
_JSON = json.JSONDecoder(parse_float=str, strict=False)  # an answer of 3.10 keeps its zero; a typed tab is fine
_NOT_SPACE = re.compile(r"\S")


def read_rows(source: str, schemas: Schemas[Any]) -> Rows:
    """`schemas` tells a CSV file's header from a title above it."""
    if (split := hub.SPLIT.fullmatch(source)) and not split["name"].lower().endswith(_SUFFIXES):
        yield from numbered(hub.read_split(split), source)
        return
    try:
        path = _locate(source)
        match path.suffix.lower():
            case ".jsonl" | ".ndjson":
                yield from _json_lines(path, source)
            case ".json":
                yield from numbered(_json_documents(path, source), source)
            case ".parquet":
                yield from numbered(_parquet(path, source), source)
            case ".csv" | ".tsv":
                yield from _csv(path, source, schemas)
            case _:
                raise InputError(f"{source}: expected a file that ends in one of {', '.join(_SUFFIXES)}")
    except UnicodeDecodeError as error:
        raise InputError(f"{source}: not UTF-8 text; save it as UTF-8 (in Excel, 'CSV UTF-8')") from error
    except OSError as error:
        raise InputError(f"{source}: cannot read it: {error.strerror or ' '.join(str(error).split())}") from error


def _locate(source: str) -> Path:
    if file := hub.FILE.fullmatch(source):
        return hub.download_file(file)
    if source.startswith("builtin:"):
        shipped = {f"builtin:{path.stem}": path for path in sorted(BUILTIN.glob("*.jsonl"))}
        require(source in shipped, f"{source}: the built-in sets are {', '.join(shipped)}")
        return shipped[source]
    path = Path(source).expanduser()
    hint = "a hub source is OWNER/NAME:split or hf://datasets/OWNER/NAME/FILE"
    require(path.exists(), f"{source}: no such file ({hint})")
    return path


def numbered(rows: Iterable[Any], source: str) -> Rows:
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def _json_lines(path: Path, source: str) -> Rows:
    with path.open(encoding=_ENCODING) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARS:
                raise InputError(f"{source}, line {number}: over the limit of {MAX_ROW_CHARS:,} characters")
            if line.isspace():
                continue
            try:
                yield f"{source}, line {number}", _JSON.decode(line.rstrip())
            except json.JSONDecodeError as error:
                raise InputError(f"{_not_json(source, number, error)}; each line must be one whole object") from error


def _json_documents(path: Path, source: str) -> Iterator[Any]:
    """An array of rows, or rows one after another, which is how `datasets` writes a .json file."""
    text, end = path.read_text(encoding=_ENCODING), 0
    while start := _NOT_SPACE.search(text, end):
        try:
            document, end = _JSON.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise InputError(_not_json(source, error.lineno, error)) from error
        yield from document if isinstance(document, list) else [document]


def _not_json(source: str, line: int, error: json.JSONDecodeError) -> str:
    return f"{source}, line {line}, column {error.colno}: not valid JSON ({error.msg})"


def _parquet(path: Path, source: str) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(batch_size=256):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"{source}: not a readable Parquet file: {' '.join(str(error).split())}") from error


def _csv(path: Path, source: str, schemas: Schemas[Any]) -> Rows:
    delimiter, header_number, names = _find_header(path, source, schemas)
    repeated = sorted({name for name in names if name and names.count(name) > 1})
    require(not repeated, f"{source}, row {header_number}: more than one column is named {', '.join(repeated)}")
    for number, cells in _cells(path, source, delimiter, strict=True):
        if number <= header_number or not cells:
            continue
        if len(cells) > len(names):
            raise InputError(f"{source}, row {number}: more cells than columns; put text with {delimiter!r} in quotes")
        if list(map(plain_name, cells)) == names:  # files joined end to end repeat the header
            continue
        where, row = f"{source}, row {number}", dict(zip_longest(names, cells))
        if delimiter == ";":
            _refuse_thousands_point(row, where)
        yield where, row


def _refuse_thousands_point(row: dict[str, Any], where: str) -> None:
    """Spreadsheets that save with semicolons write a thousand as 1.000."""
    for name in WEIGHT_NAMES:
        if re.fullmatch(r"[-−+]?[1-9]\d{0,2}\.\d{3}\s*", weight := row.get(name) or ""):
            raise InputError(f"{where}, field {name}: {AMBIGUOUS_NUMBER}; got {weight!r}")


def _find_header(path: Path, source: str, schemas: Schemas[Any]) -> tuple[str, int, list[str]]:
    """The header is the first row that names a schema's columns, and the delimiter is the one that shows them."""
    headers = [
        (delimiter, number, names)
        for delimiter in _DELIMITERS
        for number, cells in islice(_cells(path, source, delimiter, strict=False), _HEADER_WITHIN_ROWS)
        if schemas.find(names := list(map(plain_name, cells)))
    ]
    require(headers, f"{source}: none of the first {_HEADER_WITHIN_ROWS} rows is a header with {schemas.expected}")
    return min(headers, key=lambda header: header[1])


def _cells(path: Path, source: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Rows as a spreadsheet numbers them, without the empty cells at their ends."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    number = 0
    with path.open(encoding=_ENCODING) as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict)
        try:
            for number, cells in enumerate(reader, 1):
                while cells and not cells[-1].strip():
                    cells.pop()
                yield number, cells
        except csv.Error as error:
            raise InputError(f"{source}, row {number + 1}: not valid CSV ({error}); check its quotes") from error
