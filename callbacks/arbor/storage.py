"""ARBOR's memory as versioned plain data: in checkpoints, and in a JSON file that can start another run."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from lit_rubric import InputError, replacing

from .memory import Memory


class _Saved(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    version: Literal[1]
    memory: Memory


def dump(memory: Memory) -> dict[str, Any]:
    return _Saved(version=1, memory=memory).model_dump(mode="json")


def parse(saved: object, source: str) -> Memory:
    try:
        return _Saved.model_validate(saved).memory
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "top level"
        raise InputError(
            f"{source} is not an ARBOR memory that this version reads ({field}: {first['msg']})."
        ) from None


def write(memory: Memory, path: Path) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(dump(memory), indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read(path: Path) -> Memory:
    try:
        saved = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read ARBOR's memory from {path}: {error}") from None
    return parse(saved, str(path))
