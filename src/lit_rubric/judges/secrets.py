"""Which of an LLM's settings may be stored in clear. No list of secret names is complete, so this lists the rest."""

from collections.abc import Mapping
from typing import Any

from ..identity import concealed

_HARMLESS_TEXT = frozenset(
    {
        "api_version",
        "aws_region_name",
        "custom_llm_provider",
        "effort",
        "prompt_cache_key",
        "reasoning_effort",
        "service_tier",
        "stop",
        "type",
        "verbosity",
        "vertex_location",
    }
)


def public_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers and switches stay, as does text under a harmless name. Other text becomes its digest."""
    return {name: _public(name, value) for name, value in params.items()}


def _public(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return public_params(value)
    if isinstance(value, list | tuple):
        return [_public(name, item) for item in value]
    if value is None or isinstance(value, bool | int | float) or name in _HARMLESS_TEXT:
        return value
    return concealed(value)
