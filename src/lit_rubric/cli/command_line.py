"""What must be known before jsonargparse parses: the configs, the run that goes on, and the folder to work in."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..run.folder import RunFolder
from . import configs
from .texts import keys_of, leaves, with_texts
from .workdir import Move


class Flag(NamedTuple):
    name: str
    value: str | None = None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value}"


@dataclass(frozen=True)
class CommandLine:
    flags: list[Flag]
    """In order, a resumed run's own config first. Their paths start from the folder to work in."""
    configs: dict[str, dict[str, Any]]
    """By their paths in `flags`."""
    own_config: str | None
    """The run's, if it is read."""
    checkpoint: Path | None
    move: Move

    @classmethod
    def read(cls, arguments: Sequence[str]) -> "CommandLine":
        typed = list(_flags(arguments))
        files = {name: configs.locate(name) for name in _values(typed, "--config")}
        contents = {name: configs.read(path) for name, path in files.items()}
        checkpoint = next((Path(path).expanduser() for path in reversed(_values(typed, "--ckpt_path"))), None)
        run = RunFolder.around(checkpoint) if checkpoint else None

        move, own_config, flags, read = Move(Path.cwd(), Path.cwd()), None, [], {}
        if run and run.config.exists() and not any(map(configs.names_a_policy, contents.values())):
            content = configs.read(run.config)
            move = Move.to_run(run, content)
            own_config = str(move.kept(run.config))
            read[own_config] = content
            beside_it = Flag("--trainer.default_root_dir", move.stored(run.path.resolve().parent))
            flags += [Flag("--config", own_config), beside_it]
        for name, value in typed:
            if name == "--config" and value is not None:
                path = str(move.kept(files[value]))
                read[path], value = contents[value], path
            elif value is not None:
                value = _rebased(name, value, move)
            flags.append(Flag(name, value))
        return cls(flags, read, own_config, checkpoint and move.kept(checkpoint), move)

    def values(self, name: str) -> list[str]:
        return _values(self.flags, name)

    def config_that_set(self, complaint: str) -> str | None:
        """The file from which the setting comes that a constructor's message names, unless a flag has set it since."""
        words = set(re.findall(r"[\w-]+(?:\.\d+)?", complaint))
        for name, value in reversed(self.flags):
            is_a_file = name == "--config" and value is not None
            for keys, leaf in leaves(self.configs[str(value)] if is_a_file else {name: value}):
                is_quoted = str(leaf) in words or f"{leaf}.0" in words
                if f"{'.'.join(keys)} " in complaint or (keys[-1] in words and is_quoted):
                    return value if is_a_file else None
        return None


def _flags(arguments: Sequence[str]) -> Iterator[Flag]:
    words = list(arguments)
    while words:
        word = words.pop(0)
        name, equals, value = word.partition("=")
        name = "--config" if name == "-c" else name
        if not name.startswith("--"):
            yield Flag(word)
        elif equals:
            yield Flag(name, value)
        else:
            yield Flag(name, words.pop(0) if words and not re.match(r"--\w|-c$", words[0]) else None)


def _values(flags: Sequence[Flag], name: str) -> list[str]:
    return [flag.value for flag in flags if flag.name == name and flag.value is not None]


def _rebased(name: str, value: str, move: Move) -> str:
    if move.start == move.workdir or not value.startswith(("{", "[")):
        return move.rebased(keys_of(name), value)
    try:
        return json.dumps(with_texts(yaml.safe_load(value), move.rebased, keys_of(name)), default=str)
    except yaml.YAMLError:  # then jsonargparse takes it as text too
        return value
