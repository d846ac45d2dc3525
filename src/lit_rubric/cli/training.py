"""`fit` and `validate`, on LightningCLI."""

import importlib
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml
from jsonargparse import set_parsing_settings
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from ..data.module import RubricDataModule
from ..errors import InputError, require
from ..grpo.module import GRPOModule
from ..run.checkpoint import SavedRun
from ..run.console import show_messages
from ..run.keeper import Launch
from ..run.lightning import DEFAULT_INTERVAL, prepare
from . import callbacks, secrets
from .command_line import CommandLine
from .help import FLAGS
from .parser import Parser, explain


def fit(arguments: Sequence[str]) -> None:
    cli = RubricCLI("fit", arguments)
    cli.trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=cli.config.ckpt_path, weights_only=True)


def validate(arguments: Sequence[str]) -> None:
    cli = RubricCLI("validate", arguments)
    cli.trainer.validate(cli.model, datamodule=cli.datamodule, ckpt_path=cli.config.ckpt_path, weights_only=True)
    run = cli.model.run
    for name, prefix in run.plan.prefixes.items():
        of_which = f" to {name}" if len(run.plan.prefixes) > 1 else ""
        print(f"The graded responses{of_which} are in {run.folder.samples(prefix, run.step)}")


class RubricCLI(LightningCLI):
    """Parses the arguments, and builds `model`, `datamodule` and `trainer`. It moves to a resumed run's workdir."""

    def __init__(self, command: str, arguments: Sequence[str]) -> None:
        _quieten_dependencies()
        show_messages()
        self.line = line = CommandLine.read(arguments)
        line.move.make()
        self.saved = SavedRun.open(line.checkpoint) if line.checkpoint else None
        importlib.import_module("lit_rubric.callbacks")  # so that a config can name them without their path
        sys.path += [str(line.move.workdir), str(line.move.start)]  # and the user's own modules
        set_parsing_settings(docstring_parse_attribute_docstrings=True)
        super().__init__(
            GRPOModule,
            RubricDataModule,
            run=False,
            seed_everything_default=0,
            trainer_defaults={
                "accelerator": "cpu" if torch.backends.mps.is_available() else "auto",
                "devices": 1,
                "val_check_interval": DEFAULT_INTERVAL,
                "default_root_dir": "runs",
                "callbacks": [Checkpoint()],  # which keeps Lightning from adding a ModelCheckpoint
            },
            parser_class=Parser,
            parser_kwargs={"prog": f"lit-rubric {command}", "exit_on_error": False},
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        def described(flag: str) -> dict[str, Any]:
            return dict(zip(("metavar", "help"), FLAGS[flag], strict=True))

        parser.add_argument("--ckpt_path", type=str | None, **described("--ckpt_path"))
        parser.add_argument("--without", action="append", default=[], **described("--without"))
        parser.add_argument("--secrets_from", action="append", default=[], **described("--secrets_from"))
        parser.add_argument("--help_all", action="help", help=FLAGS["--help_all"][1])

    def parse_arguments(self, parser: Any, args: Any) -> None:
        line, config = self.line, parser.parse_line(self.line)
        seed = config.seed_everything
        require(
            isinstance(seed, int) and 0 <= seed < 2**32, f"seed_everything must be from 0 to {2**32 - 1}, not {seed}."
        )
        read = [line.configs[path] for path in line.values("--config")]
        config.trainer.callbacks = callbacks.stack(config.trainer.callbacks, read, config.without)
        config.ckpt_path = str(line.checkpoint) if line.checkpoint else config.ckpt_path

        typed = [line.move.stored(Path(path)) for path in line.configs if path != line.own_config]
        runs_config = self.saved.folder.config if self.saved and self.saved.folder else None
        self.config, sources = secrets.restored(config, [*config.secrets_from, *typed], runs_config)
        self.config.secrets_from = sources

    def instantiate_classes(self) -> None:
        config_text = self._config_to_save()
        if root := self.config.trainer.default_root_dir:  # which all paths that the run prints start with
            self.config.trainer.default_root_dir = str(self.line.move.shown(Path(root)))
        try:
            super().instantiate_classes()
            prepare(self.trainer)  # before Lightning would start a process for each device
        except (ValueError, MisconfigurationException) as error:
            message = explain(error)
            file = self.line.config_that_set(message)
            raise InputError(f"{file}: {message}" if file else message) from None
        self.model.launch = Launch(config_text, self.saved)

    def _config_to_save(self) -> str:
        resolved = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        # These describe this one command, and must not carry over to the one that resumes it.
        del resolved["ckpt_path"], resolved["without"], resolved["model"]["fork"]
        if not resolved["secrets_from"]:
            del resolved["secrets_from"]
        return yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True)


def _quieten_dependencies() -> None:
    """Their warnings still show, but not their tips and their bars for reading weights."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()
