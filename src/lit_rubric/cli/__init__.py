"""The `lit-rubric` command. A subcommand's module is imported only when it runs, since torch takes seconds."""

import argparse
import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from .failures import in_one_line
from .help import show_help

_COMMANDS = {
    "fit": ("training", "Train a policy."),
    "validate": ("training", "Score a checkpoint or an adapter on the held-out tasks."),
    "check": ("check", "Check a config's data, judges and cost before any training."),
    "compare": ("compare", "Compare runs on their saved evaluations, and write a report."),
    "export": ("export", "Write a run's policy as a PEFT adapter or a merged model."),
}


class _ShowVersion(argparse.Action):
    """argparse's own action would have every command look the version up."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(parser.prog, version("lit-rubric"))
        parser.exit()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="lit-rubric",
        description="GRPO on rubric rewards that shows reward hacking and defends against it.",
        epilog="Start with: lit-rubric fit --config quickstart",
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    chosen, rest = parser.parse_known_args(arguments)
    module_name, summary = _COMMANDS[chosen.command]
    with in_one_line(), _working_folder_kept():
        if module_name in ("training", "check") and {"-h", "--help"} & set(rest):
            show_help(chosen.command, summary)
        getattr(_import_for_good(f"{__name__}.{module_name}"), chosen.command)(rest)


@contextlib.contextmanager
def _working_folder_kept() -> Iterator[None]:
    """A command that reads a run's config moves to that run's, and makes the cache's path absolute."""
    cache = os.environ.get("LIT_RUBRIC_CACHE")
    try:
        with contextlib.chdir("."):
            yield
    finally:
        if cache:
            os.environ["LIT_RUBRIC_CACHE"] = cache


def _import_for_good(name: str) -> ModuleType:
    """Hides what the import creates from the garbage collector, which would spend seconds on it, now and at exit."""
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
