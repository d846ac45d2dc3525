"""A run's folder: what lies where, and the version of its format. Nothing here needs torch."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError, require

FORMAT = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, root: Path) -> "RunFolder":
        """A folder that no other run has, even one that starts at the same moment."""
        try:
            root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"trainer.default_root_dir: cannot make {root}: {error.strerror}") from error
        taken = [int(n) for path in root.glob("version_*") if (n := path.name.removeprefix("version_")).isdecimal()]
        for version in itertools.count(max(taken, default=-1) + 1):
            with contextlib.suppress(FileExistsError):
                (root / f"version_{version}").mkdir()
                break
        return cls(root / f"version_{version}")

    @classmethod
    def around(cls, path: Path) -> "RunFolder | None":
        """The run that a checkpoint belongs to."""
        return cls(path.parent.parent) if cls(path.parent.parent).manifest.is_file() else None

    @property
    def manifest(self) -> Path:
        return self.path / "run.json"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def best_adapter(self) -> Path:
        return self.path / "best"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def held_out(self) -> Path:
        return self.path / "eval" / "tasks.jsonl"

    def samples(self, kind: str, step: int) -> Path:
        """`kind` is train or eval."""
        return self.path / kind / f"step-{step:06d}.jsonl"

    def sample_steps(self, kind: str) -> list[int]:
        return sorted(int(path.stem.removeprefix("step-")) for path in (self.path / kind).glob("step-*.jsonl"))

    def write_manifest(self, content: Mapping[str, Any]) -> None:
        with replacing(self.manifest) as draft:
            draft.write_text(json.dumps({"format": FORMAT, **content}, indent=2) + "\n", encoding="utf-8")

    def read_manifest(self) -> dict[str, Any]:
        require(self.manifest.is_file(), f"{self.path} is not a run's folder: it has no {self.manifest.name}.")
        manifest: dict[str, Any] = json.loads(self.manifest.read_bytes())
        require(manifest["format"] <= FORMAT, f"{self.path} was written by a newer lit-rubric: upgrade to read it.")
        return manifest

    def read_metrics(self) -> list[dict[str, float]]:
        """One row per step and phase. A last line that a crash cut short is not a row."""
        lines = self.metrics.read_bytes().split(b"\n")[:-1] if self.metrics.exists() else []
        return [json.loads(line) for line in lines]

    def rewind(self, step: int) -> None:
        """Drops what a crashed run logged after its checkpoint, as those steps are about to run again."""
        write_lines(self.metrics, [row for row in self.read_metrics() if row["step"] <= step])
        for kind in ("train", "eval"):
            for later in self.sample_steps(kind):
                if later > step:
                    self.samples(kind, later).unlink()


def flat_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A manifest's settings without their sections."""
    sections = (value if isinstance(value, dict) else {key: value} for key, value in settings.items())
    return {key: value for section in sections for key, value in section.items()}


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path` in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    yield draft
    draft.replace(path)


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
