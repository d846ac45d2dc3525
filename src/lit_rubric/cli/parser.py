"""jsonargparse's parser, with short errors that name their file, dumps that hold no secret, and two kinds of flag."""

import argparse
import traceback
from collections.abc import Iterator
from typing import Any

from jsonargparse import ArgumentError, Namespace
from lightning.pytorch.cli import LightningArgumentParser

from ..errors import InputError
from ..run.migrations import settings_that_1_implied
from . import callbacks, secrets
from .command_line import CommandLine, Flag
from .configs import flat
from .texts import with_texts

_DETOUR = "--nested_flag"
_CALLBACKS, _HELD_OUT = "--trainer.callbacks", "--data.val"


class Parser(LightningArgumentParser):
    line: CommandLine | None = None
    """jsonargparse makes parsers of this class for nested classes too, and those have none."""

    def parse_line(self, line: CommandLine) -> Any:
        self.line = line
        self.add_argument(_DETOUR, action=_NestedFlag, default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        try:
            return self.parse_args([f"{_DETOUR}={flag}" if _is_nested(flag) else str(flag) for flag in line.flags])
        except ArgumentError as error:
            message = explain(error)
            for flag in line.flags:  # an unknown flag is quoted with its value
                message = message.replace(str(flag), flag.name)
            raise InputError(message) from None

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        if self.line is None or path not in self.line.configs:
            return super().parse_path(path, *args, **kwargs)
        try:
            parsed = super().parse_path(path, *args, **kwargs)
            # jsonargparse looks for unknown keys only once it has merged all files.
            plain = parsed.clone()
            for appended in [key for key in parsed.keys() if key.endswith("+")]:  # noqa: SIM118 (dotted keys)
                del plain[appended]
            self.validate(plain, skip_required=True)
        except (ArgumentError, KeyError, TypeError) as error:
            raise InputError(f"{path}: {explain(error)}") from None
        if path != self.line.own_config:
            return with_texts(parsed, self.line.move.rebased)
        stored = flat(self.line.configs[path]).get("trainer.callbacks") or []
        for as_stored, callback in zip(stored, parsed.get("trainer.callbacks") or [], strict=True):
            for name, value in settings_that_1_implied(as_stored).items():
                callback.init_args[name] = value
        return parsed

    def dump(self, namespace: Namespace, *args: Any, **kwargs: Any) -> str:
        return str(super().dump(secrets.public(namespace) if self.line else namespace, *args, **kwargs))

    def add_class_arguments(self, theclass: type, nested_key: str | None = None, *args: Any, **kwargs: Any) -> Any:
        # Otherwise the file that data.train names would be opened as a config.
        kwargs["sub_configs"] = nested_key != "data"
        return super().add_class_arguments(theclass, nested_key, *args, **kwargs)


class _NestedFlag(argparse.Action):
    """jsonargparse would give the flag to the last callback, or let a named held-out set replace a lone one."""

    def __call__(self, parser: Any, config: Any, flag: Any, option_string: str | None = None) -> None:
        name, _, value = flag.partition("=")
        if name.startswith(_HELD_OUT):
            # A run that goes on keeps its set, even one that was split off.
            if (config.data.val or parser.line.own_config) and not isinstance(config.data.val, dict):
                config.data.val = {"val": config.data.val}
            parser._option_string_actions[_HELD_OUT](parser, config, value, name)
            return
        listed = callbacks.as_list(config.trainer.callbacks)
        place = callbacks.place_of_taker(listed, name, parser.line.values("--without"))
        config.trainer.callbacks = [listed[place]]
        parser._option_string_actions[_CALLBACKS](parser, config, value, name)
        config.trainer.callbacks = [*listed[:place], *config.trainer.callbacks, *listed[place + 1 :]]


def _is_nested(flag: Flag) -> bool:
    is_a_setting = flag.value is not None and not flag.name.endswith(".help")
    return is_a_setting and flag.name.startswith((f"{_CALLBACKS}.", f"{_HELD_OUT}."))


def explain(error: BaseException) -> str:
    """The setting and the first cause. jsonargparse's own message lists every type that the value failed to be."""
    chain = list(_causes(error))
    headlines = [str(cause).strip().partition("\n")[0] for cause in chain]
    # Its errors have no fields, so the keys come from their headlines.
    keys = [line.split('"')[1] for line in headlines if line.startswith('Parser key "')]
    problem = str(chain[-1])
    if isinstance(chain[-1], InputError):
        return problem
    if _is_jsonargparses(chain[-1]):
        problem = headlines[-1].partition(". Got value: ")[0]  # which may hold a key
    if name := problem.partition("Expected a dot import path string: ")[2]:
        problem = f"No class is named {name}. Give its full path, as in lit_rubric.LLMJudge"
    return ": ".join(filter(None, [".".join(dict.fromkeys(keys)), problem]))


def _causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if error.__cause__ and _is_jsonargparses(error):
        yield from _causes(error.__cause__)


def _is_jsonargparses(error: BaseException) -> bool:
    *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
    return str(raiser.f_globals["__name__"]).startswith("jsonargparse")
