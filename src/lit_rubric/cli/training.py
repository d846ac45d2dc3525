"""`fit` and `validate`, on LightningCLI."""

import importlib
import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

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
from . import configs


def fit(arguments: Sequence[str]) -> None:
    cli = RubricCLI("fit", arguments)
    cli.trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=cli.config.ckpt_path, weights_only=True)


def validate(arguments: Sequence[str]) -> None:
    cli = RubricCLI("validate", arguments)
    cli.trainer.validate(cli.model, datamodule=cli.datamodule, ckpt_path=cli.config.ckpt_path, weights_only=True)
    print(f"The graded responses are in {cli.model.run.folder.samples('eval', cli.trainer.global_step)}")


# jsonargparse lists every type that a value failed to be; these lines of that list say nothing.
_NOISE = re.compile(
    "Does not validate|Subtypes:|Errors:|Given value|Expected a <class 'NoneType'>|Expected a path but|"
    "Not a valid subclass|Subclass types|a class path|a dict with"
)
_PLAINER = {
    r"Expected a dot import path string: (\w+)": r"No class is named \1. Give its full path, as in lit_rubric.LLMJudge",
    r"(Got value: .*) Option '.*' is not accepted$": r"\1",
    r'^("trainer.callbacks": Option .* is not accepted)$': r"\1. A flag goes to the callback that is listed last.",
}


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        lines = dict.fromkeys(line.strip(" -") for line in message.splitlines())
        text = " ".join(line for line in lines if not _NOISE.match(line)).removeprefix("Parser key ")
        for pattern, plainer in _PLAINER.items():
            text = re.sub(pattern, plainer, text)
        raise InputError(text)

    def add_class_arguments(self, theclass: type, nested_key: str | None = None, *args: Any, **kwargs: Any) -> Any:
        # Otherwise the file that data.train names would be opened as a config.
        kwargs["sub_configs"] = nested_key != "data"
        return super().add_class_arguments(theclass, nested_key, *args, **kwargs)


class RubricCLI(LightningCLI):
    """Parses the arguments, and builds `model`, `datamodule` and `trainer`."""

    def __init__(self, command: str, arguments: Sequence[str]) -> None:
        _quieten_dependencies()
        show_messages()
        importlib.import_module("lit_rubric.callbacks")  # so that a config can name them without their path
        sys.path.append(str(Path.cwd()))  # so that a class_path can name the user's own module
        set_parsing_settings(docstring_parse_attribute_docstrings=True)
        super().__init__(
            GRPOModule,
            RubricDataModule,
            args=list(arguments),
            run=False,
            seed_everything_default=0,
            trainer_defaults={
                "accelerator": "cpu" if torch.backends.mps.is_available() else "auto",
                "devices": 1,
                "val_check_interval": DEFAULT_INTERVAL,
                "default_root_dir": "runs",
                "callbacks": [Checkpoint()],  # which keeps Lightning from adding a ModelCheckpoint
            },
            parser_class=_Parser,
            parser_kwargs={"prog": f"lit-rubric {command}", "description": _DESCRIPTION},
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint, a run's folder or its best/. Its config is the default one.",
        )
        parser.add_argument(
            "--without", action="append", default=[], metavar="CLASS", help="Leave out a callback that a config lists."
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        arguments, read, self.saved = _with_configs_read(args)
        self.config = parser.parse_args(arguments)
        seed = self.config.seed_everything
        require(
            isinstance(seed, int) and 0 <= seed < 2**32, f"seed_everything must be from 0 to {2**32 - 1}, not {seed}."
        )
        listed = self.config.trainer.callbacks or []
        listed = listed if isinstance(listed, list) else [listed]
        self.config.trainer.callbacks = configs.stack(listed, read, self.config.without)

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except (ValueError, MisconfigurationException) as error:
            raise InputError(str(error.__cause__ if isinstance(error.__cause__, InputError) else error)) from error
        prepare(self.trainer)  # before Lightning would start a process for each device
        resolved = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        # These describe this one command, and must not carry over to the one that resumes it.
        del resolved["ckpt_path"], resolved["without"], resolved["model"]["fork"]
        self.model.launch = Launch(yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True), self.saved)


_DESCRIPTION = f"--config takes a path or a name, and later ones win. Shipped: {', '.join(configs.shipped_names())}."


def _with_configs_read(arguments: list[str]) -> tuple[list[str], list[dict[str, Any]], SavedRun | None]:
    """Turns the names of configs into paths, and puts a resumed run's own config under any overlays."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith(_OWN) else [word])]
    read, saved = [], None
    for i, word in enumerate(words[:-1]):
        if word in ("--config", "-c"):
            path = configs.locate(words[i + 1])
            words[i + 1] = str(path)
            read.append(configs.read(path))
    if "--ckpt_path" in words[:-1]:
        at = words.index("--ckpt_path") + 1
        saved = SavedRun.open(Path(words[at]).expanduser())
        run = saved.folder
        if run and run.config.exists() and not any(map(configs.names_a_policy, read)):
            words, read = ["--config", str(run.config), *words], [configs.read(run.config), *read]
    return words, read, saved


_OWN = ("--config=", "--ckpt_path=")


def _quieten_dependencies() -> None:
    """Their warnings still show, but not their tips and their bars for reading weights."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()
