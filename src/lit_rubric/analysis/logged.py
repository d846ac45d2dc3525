"""A run as its manifest and its metrics tell it, both of which are quick to read."""

from ..errors import InputError
from ..run.folder import RunFolder


class LoggedRun:
    def __init__(self, folder: RunFolder, name: str | None = None) -> None:
        """`name` is the user's, for the run's arm."""
        self.folder, self.name = folder, name
        self.steps = folder.sample_steps("eval")
        try:
            self.spec, self._metrics = folder.read_spec(), folder.read_metrics()
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{folder.path} has a damaged run.json or metrics.jsonl: {error!r}") from error
        self.gold_judge = self.spec.gold_judges.get("gold")
        own_steps = [step for step in self.steps if step >= (self.spec.forked_at or 0)]
        self.trained = len(own_steps) > 1 or bool(self.logged("time/step"))
        """If not, it is a scored model: the base, an adapter or a checkpoint, evaluated once."""

    def __str__(self) -> str:
        return str(self.folder.path)

    def logged(self, tag: str) -> dict[int, float]:
        return {int(row["step"]): row[tag] for row in self._metrics if tag in row}

    @property
    def prefixes(self) -> dict[str, str]:
        """Where each held-out set logs, by its fingerprint. Of a set that is listed twice, the first."""
        return {fingerprint: prefix for prefix, fingerprint in reversed(self.spec.held_out_by_prefix.items())}
