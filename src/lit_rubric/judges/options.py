"""The settings of a language model behind an API, shared by `LLM` and `LLMJudge`."""

import re
from dataclasses import KW_ONLY, dataclass, field
from itertools import chain
from typing import Any

from ..errors import require
from .secrets import REFERENCE, public_params

_OWN_PARAMS = {"model", "messages", "api_base", "base_url", "response_format", "stream", "n", "timeout"}


@dataclass(eq=False, repr=False)
class LLMOptions:
    model: str
    """litellm's name for the model, such as openai/gpt-6-luna or anthropic/claude-sonnet-4-6."""
    api_base: str | None = None
    """The address of your own server or gateway. It is sent no key but the one that api_key_env names."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the key. By default the provider's usual one."""
    cache: bool = True
    """Keep replies on disk, so that later runs do not pay for them again."""
    _: KW_ONLY
    params: dict[str, Any] = field(default_factory=dict)
    """More arguments for litellm, such as max_tokens or reasoning_effort. The temperature is 0 unless set here.
    In any text here or in api_base, ${NAME} stands for an environment variable, which is read at each call."""
    params_for: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Defaults for params, by model. Only the entry for `model` is used, so another model inherits none of them."""
    concurrency: int = 256
    """The most requests in flight at once."""
    requests_per_minute: float | None = None
    """Space the requests evenly at this rate."""
    timeout: float = 120.0
    """Seconds to wait for one reply."""
    attempts: int = 4
    """Tries at a request that errs, times out or gets a malformed reply. Rate-limited tries do not count."""
    backoff: float = 1.0
    """Seconds before the first retry. The wait doubles each time, up to a minute."""
    patience: float = 600.0
    """Seconds of outage after which the run stops."""
    input_price: float | None = None
    """Dollars per million input tokens, in place of litellm's price."""
    output_price: float | None = None
    """Dollars per million output tokens, in place of litellm's price."""

    def __post_init__(self) -> None:
        require(self.model.strip(), "model is empty: name one, such as openai/gpt-6-luna")
        # These messages quote no value, since a key may have been pasted in.
        if self.api_base is not None and not REFERENCE.match(self.api_base):
            require(re.match(r"https?://[^/]", self.api_base, re.I), "api_base must start with http:// or https://")
        require(
            self.api_key_env is None or (self.api_key_env.isidentifier() and self.api_key_env.isupper()),
            "api_key_env takes the upper-case name of an environment variable, such as MY_KEY, and never the key",
        )
        for name in chain(self.params, *self.params_for.values()):
            require(name not in _OWN_PARAMS and not name.endswith("_retries"), f"params cannot set {name}")
            require(name != "api_key", "params cannot set api_key: name its environment variable in api_key_env")
        for name in ("concurrency", "requests_per_minute", "timeout", "attempts"):
            value = getattr(self, name)
            require(value is None or value > 0, f"{name} must be above 0, not {value}")
        for name in ("backoff", "patience", "input_price", "output_price"):
            value = getattr(self, name)
            require(value is None or value >= 0, f"{name} must be 0 or more, not {value}")
        require(
            (self.input_price is None) == (self.output_price is None),
            "set both input_price and output_price, or neither",
        )
        self.params = self.params_for.get(self.model, {}) | self.params

    def identity(self) -> dict[str, Any]:
        """How and where the model is called does not decide its replies."""
        return {"model": self.model, "params": public_params(self.params)}
