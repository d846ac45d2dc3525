"""Writes a run's metrics, hyperparameters and tables to TensorBoard, and to every logger that the user added."""

import csv
import html
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter

from ..files import replacing, spreadsheet_text
from .interface import TextTable

# TensorBoard draws one tag of several runs on one chart, so each judge's curve is written to a sub-run as well.
_CHART = "_gold_vs_train"
_SUB_RUNS = {"gold_judge": "gold_judge", "train_judge": "training_judge"}


class Dashboard:
    def __init__(self, trainer: Trainer, folder: Path, resumed_at: int | None) -> None:
        self._trainer, self._folder = trainer, folder
        self._purge_step = None if resumed_at is None else resumed_at + 1
        self._curves: dict[str, SummaryWriter] = {}
        self._board = TensorBoardLogger(
            folder.parent, name="", version=folder.name, default_hp_metric=False, purge_step=self._purge_step
        )
        trainer.loggers = [self._board, *trainer.loggers]

    def write_hyperparameters(self, hyperparameters: Mapping[str, Any]) -> None:
        for logger in self._trainer.loggers:
            logger.log_hyperparams(dict(hyperparameters))

    def write_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        for logger in self._trainer.loggers:
            logger.log_metrics(dict(metrics), step)
        prefixes = [tag.removesuffix("/gold_judge") for tag in metrics if re.fullmatch(r"eval[^/]*/gold_judge", tag)]
        for prefix in prefixes:
            for judge, sub_run in _SUB_RUNS.items():
                if (tag := f"{prefix}/{judge}") in metrics:
                    self._curve(sub_run).add_scalar(f"{prefix}/{_CHART}", metrics[tag], step)
        for writer in self._writers():
            writer.flush()

    def write_tables(self, step: int, tables: Mapping[str, TextTable]) -> None:
        for tag, table in tables.items():
            for logger in self._trainer.loggers:
                _write_table(logger, tag, table, step, self._folder)
        self._board.experiment.flush()

    def close(self) -> None:
        self._trainer.loggers = [logger for logger in self._trainer.loggers if logger is not self._board]
        self._board.save()
        for writer in self._writers():
            writer.close()

    def _curve(self, sub_run: str) -> SummaryWriter:
        if sub_run not in self._curves:
            self._curves[sub_run] = SummaryWriter(self._folder / sub_run, purge_step=self._purge_step)
        return self._curves[sub_run]

    def _writers(self) -> list[SummaryWriter]:
        return [self._board.experiment, *self._curves.values()]


def _write_table(logger: Logger, tag: str, table: TextTable, step: int, run_folder: Path) -> None:
    cells = [[str(cell) for cell in row] for row in table.rows]
    if isinstance(logger, TensorBoardLogger):
        logger.experiment.add_text(tag, _literal_table(table.header, cells), step)
    elif hasattr(logger, "log_table"):  # W&B's
        logger.log_table(key=tag, columns=list(table.header), data=cells, step=step)
    else:  # Lightning has no call for tables that all loggers share
        path = Path(logger.log_dir or run_folder) / "tables" / tag / f"step-{step:06d}.csv"
        with replacing(path) as draft, draft.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
            csv.writer(file).writerows(map(spreadsheet_text, row) for row in [table.header, *cells])


def _literal_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """TensorBoard renders text as Markdown, but leaves what is inside an HTML block alone."""

    def line(cells: Sequence[str], tag: str) -> str:
        texts = (re.sub(r"\r\n?|\n", "<br>", html.escape(cell)) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

    return "<table>" + line(header, "th") + "".join(line(row, "td") for row in rows) + "</table>"
