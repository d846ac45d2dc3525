"""A run's folder: what lies where, and the version of its format. Nothing here needs torch."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError, require
from ..files import read_lines, replacing, write_lines
from .migrations import manifest_from_1
from .spec import RunSpec

FORMAT = 2


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, root: Path) -> "RunFolder":
        """A folder that no other run has, even one that starts at the same moment."""
        try:
            root.mkdir(parents=True, exist_ok=True)
            suffixes = (path.name.removeprefix("version_") for path in root.glob("version_*"))
            newest = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=-1)
            for version in itertools.count(newest + 1):
                with contextlib.suppress(FileExistsError):
                    (root / f"version_{version}").mkdir()
                    break
        except OSError as error:
            raise InputError(f"trainer.default_root_dir: cannot make a folder in {root}: {error.strerror}") from error
        return cls(root / f"version_{version}")

    @classmethod
    def around(cls, path: Path) -> "RunFolder | None":
        """The run that `path` stands for or lies in: its folder, its best/ folder, or one of its checkpoints."""
        candidates = (path, path / "..") if path.is_dir() else (path / ".." / "..",)
        folders = (cls(Path(os.path.normpath(candidate))) for candidate in candidates)
        return next((folder for folder in folders if folder.manifest.is_file()), None)

    @property
    def manifest(self) -> Path:
        return self.path / "run.json"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def best_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "best-by-gold.ckpt"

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
    def spending(self) -> Path:
        return self.path / "spending.jsonl"

    def held_out(self, prefix: str = "eval") -> Path:
        return self.path / prefix / "tasks.jsonl"

    def samples(self, prefix: str, step: int) -> Path:
        """`prefix` is train, or a held-out set's."""
        return self.path / prefix / f"step-{step:06d}.jsonl"

    def sample_steps(self, prefix: str) -> list[int]:
        return sorted(int(path.stem.removeprefix("step-")) for path in (self.path / prefix).glob("step-*.jsonl"))

    def last_written(self) -> int | None:
        """When last.ckpt was, in nanoseconds."""
        return self.checkpoint.stat().st_mtime_ns if self.checkpoint.exists() else None

    def write_manifest(self, spec: RunSpec) -> None:
        # From the run, so that the two can move together, and in full, so that the run can move alone.
        workdir = [os.path.relpath(Path.cwd(), self.path.resolve()), str(Path.cwd())]
        manifest = {"format": FORMAT, "spec": spec.to_dict(), "workdir": workdir}
        with replacing(self.manifest) as draft:
            draft.write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")

    def read_spec(self) -> RunSpec:
        return RunSpec.from_dict(self._read_manifest()["spec"])

    def workdir(self, relative_paths: Iterable[str]) -> Path:
        """The folder that the run's relative paths start from: of the likely ones, the first that has most of them."""
        paths = list(relative_paths)
        home = self.path.resolve()
        recorded = [(home / place).resolve() for place in self._read_manifest()["workdir"]]

        def found_in(folder: Path) -> int:
            return sum(os.path.exists(folder / path) for path in paths)  # noqa: PTH110 (any text may be passed)

        best = max([*recorded, *home.parents, Path.cwd()], key=found_in)
        return best if found_in(best) else Path.cwd()

    def read_metrics(self) -> list[dict[str, float]]:
        """One row per step and phase."""
        return read_lines(self.metrics)

    def rewind(self, step: int, evaluated: bool) -> None:
        """Drops what a crashed run logged after its checkpoint, as that is about to run again."""

        def is_before(row: Mapping[str, float]) -> bool:
            return row["step"] < step or (row["step"] == step and (evaluated or not is_evaluation(row)))

        write_lines(self.metrics, filter(is_before, self.read_metrics()))
        for prefix in {path.parent.name for path in self.path.glob("*/step-*.jsonl")}:
            for later in self.sample_steps(prefix):
                if later > step:
                    self.samples(prefix, later).unlink()

    def _read_manifest(self) -> dict[str, Any]:
        require(self.manifest.is_file(), f"{self.path} is not a run's folder: it has no {self.manifest.name}.")
        try:
            manifest: dict[str, Any] = json.loads(self.manifest.read_bytes())
            version = manifest["format"]
            manifest = manifest_from_1(manifest) if version == 1 else manifest
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.manifest} is damaged: {error!r}") from error
        require(version <= FORMAT, f"{self.path} was written by a newer lit-rubric: upgrade to read it.")
        return manifest


def is_evaluation(row: Mapping[str, float]) -> bool:
    """Of a row of the metrics."""
    return "time/eval" in row
