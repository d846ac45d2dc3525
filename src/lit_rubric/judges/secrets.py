"""Which of an LLM's settings may be stored in clear. No list of secret names is complete, so this lists the rest."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from ..errors import RunStopped
from ..identity import concealed

REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
"""To an environment variable."""
DIGEST = re.compile(r"<digest [0-9a-f]{12}>")
"""What `concealed` gives."""

_ONLY_REFERENCES = re.compile(rf"(Bearer |Basic )?({REFERENCE.pattern})*")
# A run's identity holds what these let through, so to add a name later takes a migration.
_HARMLESS_TEXT = frozenset(
    {
        "additional_drop_params",
        "allowed_openai_params",
        "anthropic-beta",
        "anthropic-version",
        "api-version",
        "api_version",
        "aws_region_name",
        "base_model",
        "category",
        "custom_llm_provider",
        "data_collection",
        "effort",
        "ignore",
        "keep_alive",
        "modalities",
        "only",
        "order",
        "prompt_cache_key",
        "prompt_cache_retention",
        "quantizations",
        "reasoning_effort",
        "reasoning_format",
        "region_name",
        "service_tier",
        "sort",
        "stop",
        "summary",
        "threshold",
        "tool_choice",
        "transforms",
        "truncation",
        "ttl",
        "type",
        "verbosity",
        "vertex_location",
    }
)


def is_harmless(name: str, text: str) -> bool:
    """Of the text under that name: `api_base`, or a key at any depth of `params`."""
    if name in _HARMLESS_TEXT or _ONLY_REFERENCES.fullmatch(text) or DIGEST.fullmatch(text):
        return True
    return name == "api_base" and all(is_harmless(*part) for part in _keyed_parts(text))


def public_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers, switches and harmless text stay. Other text becomes its digest."""
    return dict(_with_texts(params, lambda name, text: text if is_harmless(name, str(text)) else concealed(text)))


def expanded(text: str) -> str:
    """With each variable that is set in the place of its reference."""
    return REFERENCE.sub(lambda reference: os.environ.get(reference[1], "").strip() or reference[0], text)


def for_a_call(model: str, settings: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """The settings as the provider gets them, and the texts in them that no message may quote."""
    secrets: set[str] = set()

    def sent(name: str, text: Any) -> Any:
        if not isinstance(text, str):
            return text
        if DIGEST.fullmatch(text):
            raise RunStopped(f"{model}: {name} is the digest that a run's files hold. Give it its value or ${{NAME}}.")
        for reference in REFERENCE.finditer(text):
            if (value := expanded(reference[0])) == reference[0]:
                raise RunStopped(f"{model}: {name} names the environment variable {reference[1]}, which is not set")
            secrets.add(value)
        if not is_harmless(name, expanded(text)):
            secrets.update(part for _, part in _keyed_parts(expanded(text)))
            secrets.add(expanded(text))
        return expanded(text)

    return _with_texts(settings, sent), secrets


def redacted(message: str, secrets: set[str]) -> str:
    """A provider may quote a secret escaped or in part, so its longer words go too."""
    words = {word for secret in secrets for word in re.findall(r"[\w-]{8,}", secret)}
    for secret in sorted(secrets | words, key=len, reverse=True):
        if len(secret) >= 4:
            message = message.replace(secret, "[key]")
    return message


def _keyed_parts(address: str) -> Iterator[tuple[str, str]]:
    """All of an address but its scheme, host and path."""
    try:
        url = urlsplit(address)
    except ValueError:
        yield "", address
        return
    yield from ((name, value or name) for name, value in parse_qsl(url.query, keep_blank_values=True))
    yield from (("", part) for part in (url.username, url.password, url.fragment) if part)
    if not (url.netloc or REFERENCE.match(address)):
        yield "", address


def _with_texts(value: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """All but numbers and switches is changed, by the nearest key above it."""
    if isinstance(value, Mapping):
        return {key: _with_texts(item, change, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts(item, change, name) for item in value]
    return value if value is None or isinstance(value, bool | int | float) else change(name, value)
