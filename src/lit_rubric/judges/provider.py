"""One attempt at a call. The only module that imports litellm, and only the worker process imports it."""

import asyncio
import os
import re
import textwrap
import time
from contextlib import suppress
from dataclasses import replace
from datetime import date
from email.utils import parsedate_to_datetime
from typing import Any

import litellm
from litellm.exceptions import ContentPolicyViolationError, ContextWindowExceededError, Timeout

from .secrets import redacted
from .wire import Call, Fault, Result, Retirement

litellm.suppress_debug_info = True

_NO_KEY = "no-key"  # given none at all, litellm would send the provider's own key to any address
_UNPAID = re.compile(r"insufficient_quota|credit balance|openai.*exceeded your current quota", re.I)
_BAD_KEY = re.compile(
    r"api[ _-]?key not valid|API_KEY_INVALID|missing .{0,20}api[ _-]?key|api_key .{0,30}must be set", re.I
)
_TOO_LONG = re.compile(r"context (length|window|size)|prompt is too long|request_too_large", re.I)


async def complete(call: Call) -> Result:
    started = time.monotonic()
    result = await _complete(call)
    return replace(result, seconds=time.monotonic() - started)


async def _complete(call: Call) -> Result:
    params = {"temperature": 0, "drop_params": True, **call.params, "num_retries": 0, "max_retries": 0}
    if call.schema:
        schema = {"name": "reply", "schema": call.schema, "strict": True}
        params["response_format"] = {"type": "json_schema", "json_schema": schema}
    try:
        async with asyncio.timeout(call.timeout):  # litellm's own starts again at every byte received
            response = await litellm.acompletion(
                model=call.model,
                messages=list(call.messages),
                api_base=call.api_base,
                api_key=call.api_key or (_NO_KEY if call.api_base else None),
                timeout=call.timeout,
                **params,
            )
    except (TimeoutError, Timeout):
        return Result(f"no reply within the timeout of {call.timeout:g} s", Fault.UNAVAILABLE)
    except Exception as error:
        fault, advice = _diagnose(error)
        return Result(f"{advice} ({_one_line(error, call)})", fault, _retry_after(error))
    text, problem = _read(response)
    usage = getattr(response, "usage", None)
    return Result(
        text,
        problem,
        input_tokens=getattr(usage, "prompt_tokens", 0) or 0,
        output_tokens=getattr(usage, "completion_tokens", 0) or 0,
        dollars=response._hidden_params.get("response_cost") or 0.0,
    )


async def prices(model: str) -> tuple[float, float] | None:
    """Dollars per million input and output tokens, where litellm's bundled table has them."""
    with suppress(Exception):  # an unknown model raises a bare Exception
        info = litellm.get_model_info(model)
        if info["key"] in litellm.model_cost and info["input_cost_per_token"]:
            return info["input_cost_per_token"] * 1e6, (info["output_cost_per_token"] or 0.0) * 1e6
    return None


async def retirement(model: str) -> Retirement | None:
    """When the model retires, where litellm's bundled table says."""
    entry = _table_entry(model)
    with suppress(KeyError, TypeError, ValueError):
        return Retirement(date.fromisoformat(entry["deprecation_date"]), entry.get("successor_model"))
    return None


def _table_entry(model: str) -> dict[str, Any]:
    """Read directly, since `get_model_info` leaves the date out."""
    model = re.sub(r"(\bft:[^:]+):.*", r"\1", model)  # a fine-tuned model is listed under its base
    if model in litellm.model_cost:
        return dict(litellm.model_cost[model])
    # Some providers' models are listed without a prefix. Another provider's model of that name has its own life.
    provider, _, name = model.partition("/")
    entry = litellm.model_cost.get(name, {})
    return dict(entry) if entry.get("litellm_provider", "").startswith(provider) else {}


def _read(response: Any) -> tuple[str, Fault | None]:
    if not response.choices:
        return "an empty reply", Fault.MALFORMED
    choice = response.choices[0]
    if choice.finish_reason == "content_filter":
        return "the provider's content filter withheld the reply", Fault.REFUSED
    if choice.finish_reason == "length":
        return "the reply was cut off: raise max_tokens in params", Fault.MALFORMED
    return choice.message.content or "", None


def _diagnose(error: Exception) -> tuple[Fault, str]:
    status, text = getattr(error, "status_code", 500), str(error)
    if isinstance(error, ContextWindowExceededError) or status == 413 or _TOO_LONG.search(text):
        return Fault.REFUSED, "the request is too long"
    if isinstance(error, ContentPolicyViolationError):
        return Fault.REFUSED, "the provider's content filter refused the request"
    if status == 402 or _UNPAID.search(text):
        return Fault.FATAL, "the account has no credit left"
    if status == 401 or _BAD_KEY.search(text):
        return Fault.FATAL, "the key is missing or was refused: check api_key_env and its variable"
    if status == 404:
        return Fault.FATAL, "the model was not found: check model and api_base"
    if "LLM Provider NOT provided" in text:
        return Fault.FATAL, "the model is unknown: name its provider too, as in openai/gpt-6-luna"
    if status == 429:
        return Fault.THROTTLED, "rate-limited"
    if 400 <= status < 500 and status not in (408, 409):
        return Fault.REJECTED, "the request was rejected"
    return Fault.UNAVAILABLE, "the server failed or cannot be reached"


def _one_line(error: Exception, call: Call) -> str:
    """Providers quote the key that they refuse, whole or starred, and litellm quotes them."""
    usual = [value for name, value in os.environ.items() if re.search("KEY|TOKEN|SECRET", name) and len(value) >= 8]
    text = redacted(str(error).partition("Traceback")[0], {call.api_key or "", *call.secrets, *map(str.strip, usual)})
    text = re.sub(r"litellm\.\w+: |\w+(Error|Exception)(:| -) ", "", text)
    return textwrap.shorten(re.sub(r"[\w-]*\*{3,}[\w-]*", "[key]", text), 300, placeholder=" …")


def _retry_after(error: Exception) -> float:
    headers = getattr(error, "litellm_response_headers", None) or getattr(
        getattr(error, "response", None), "headers", {}
    )
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0.0
