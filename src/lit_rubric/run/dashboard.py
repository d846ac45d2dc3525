"""Writes a run's figures to TensorBoard, to metrics.jsonl, and to any logger that the user added."""

import html
import json
import re
from collections.abc import Mapping, Sequence

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter

from .folder import RunFolder
from .samples import Table

# TensorBoard draws one tag of several runs on one chart, so each judge's curve is written to a sub-run as well.
_CHART, _CURVES = "eval/_gold_vs_train", {"eval/gold_judge": "gold_judge", "eval/train_judge": "training_judge"}


class Dashboard:
    def __init__(self, trainer: Trainer, folder: RunFolder, resumed_at: int | None) -> None:
        self._trainer, self._folder = trainer, folder
        self._purge_step = None if resumed_at is None else resumed_at + 1
        self._curves: dict[str, SummaryWriter] = {}
        path = folder.path
        self._board = TensorBoardLogger(
            path.parent, "", path.name, default_hp_metric=False, purge_step=self._purge_step
        )
        trainer.loggers = [self._board, *trainer.loggers]

    def write(self, step: int, figures: Mapping[str, float], tables: Mapping[str, Table]) -> None:
        with self._folder.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **figures}) + "\n")
        for logger in self._trainer.loggers:
            logger.log_metrics(dict(figures), step)
        for tag, table in tables.items():
            self._board.experiment.add_text(tag, _literal_table(*table), step)
        if _CURVES.keys() <= figures.keys():
            for tag, name in _CURVES.items():
                if name not in self._curves:
                    self._curves[name] = SummaryWriter(self._folder.path / name, purge_step=self._purge_step)
                self._curves[name].add_scalar(_CHART, figures[tag], step)
        for writer in (self._board.experiment, *self._curves.values()):
            writer.flush()

    def close(self) -> None:
        self._trainer.loggers = [logger for logger in self._trainer.loggers if logger is not self._board]
        for writer in (self._board.experiment, *self._curves.values()):
            writer.close()


def _literal_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """TensorBoard renders text as Markdown, but leaves what is inside an HTML block alone."""

    def line(cells: Sequence[object], tag: str) -> str:
        texts = (re.sub(r"\r\n?|\n", "<br>", html.escape(str(cell))) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

    return "<table>" + line(header, "th") + "".join(line(row, "td") for row in rows) + "</table>"
