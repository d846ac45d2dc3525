"""Keeps what may be a secret out of a run's config, and finds it again to resume."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from ..errors import require
from ..identity import concealed
from ..judges.secrets import DIGEST, REFERENCE, expanded, is_harmless
from .texts import Keys, texts, with_texts

# By name and not by class, since a user's own judge may hand these on to an LLM.
_LLM_SETTINGS = {"api_base", "params", "params_for"}


def public(config: Any) -> Any:
    return with_texts(config, lambda keys, text: concealed(text) if _is_secret(keys, text) else text)


def restored(config: Any, sources: Sequence[str], runs_config: Path | None) -> tuple[Any, list[str]]:
    """The config with a value for each digest, and the sources that a later resume will need for that.

    A source is a YAML file or a `${NAME}`. Those at hand count too, since a value's digest shows if it is the one.
    """
    references = [text for keys, text in texts(config) if _LLM_SETTINGS & set(keys) and REFERENCE.search(text)]
    if not references and not any(DIGEST.fullmatch(text) for _, text in texts(public(config))):
        return config, []
    at_hand = [*references, *sorted(map(str, Path().glob("*.y*ml")))]
    offers = {source: _values_in(source) for source in [*sources, *at_hand]}
    by_digest = {concealed(value): value for values in offers.values() for value in values}
    earlier = _values_in(str(runs_config)) if runs_config else set()

    def value_of(keys: Keys, text: str) -> str:
        if text in references and text not in earlier and {expanded(text), concealed(expanded(text))} & earlier:
            return expanded(text)  # the value has only moved to a variable, so the judge is the same
        if not DIGEST.fullmatch(text):
            return text
        require(
            text in by_digest,
            f"The config holds only a digest of {'.'.join(keys)}. Add --secrets_from '${{NAME}}' for an "
            "environment variable that holds its value, or --secrets_from FILE for a config that does.",
        )
        return by_digest[text]

    config = with_texts(config, value_of)
    needed = {text for keys, text in texts(config) if _is_secret(keys, text)}
    return config, [source for source, values in offers.items() if needed & values and _may_be_stored(source)]


def _is_secret(keys: Keys, text: str) -> bool:
    return bool(_LLM_SETTINGS & set(keys)) and not is_harmless(keys[-1], text)


def _values_in(source: str) -> set[str]:
    if REFERENCE.search(source):
        return {expanded(source)}
    with contextlib.suppress(OSError, ValueError, yaml.YAMLError):  # it may have gone since the run began
        content = yaml.load(Path(source).read_text(encoding="utf-8-sig"), yaml.BaseLoader)
        return {text for _, text in texts(content)}
    return set()


def _may_be_stored(source: str) -> bool:
    return not REFERENCE.search(source) or is_harmless("api_base", source)
