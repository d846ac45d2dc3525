"""The one client for language models behind an API: its cache, limits, accounts and retry policy."""

import asyncio
import functools
import json
import logging
import math
import os
import random
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass

from aiolimiter import AsyncLimiter
from pydantic import BaseModel

from .. import background
from ..errors import InputError, RunStopped
from ..identity import digest
from ..types import Message
from . import worker
from .cache import ReplyCache
from .ledger import Usage, charged_to, current_account
from .options import LLMOptions
from .secrets import for_a_call
from .structured import Reply, parse, strict_schema
from .wire import Call, Fault, Result

PROBE: Message = {"role": "user", "content": "Reply with the word OK."}
_LONGEST_WAIT = 60.0
_UNKNOWN_REPLY_TOKENS = 4096
_WINDOW = 200
"""The run stops when more than half of the last this many requests get no usable reply."""

log = logging.getLogger(__name__)
_jitter = random.Random()  # its own, so that retries leave the global generator alone


@dataclass(eq=False, repr=False)
class LLM(LLMOptions):
    """A language model behind an API, asked for structured replies."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.usage = Usage()
        """Totals since the client was made. The run has its own, in its ledger."""
        self._dearest_call: float | None = None
        self._longest_reply = 0
        self._replies = ReplyCache(on_disk=self.cache)
        self._in_flight: dict[str, Future[str | None]] = {}
        self._slots = asyncio.Semaphore(self.concurrency)
        self._pace = AsyncLimiter(1, 60 / self.requests_per_minute) if self.requests_per_minute else nullcontext()
        self._answered_at: float | None = None
        self._probe: asyncio.Task[None] | None = None
        self._given_up: deque[bool] = deque(maxlen=_WINDOW)
        self._warned: set[tuple[Fault | None, str]] = set()

    def __repr__(self) -> str:
        return f"LLM({self.model!r})"

    async def ask(self, messages: Sequence[Message], reply: type[Reply]) -> Reply | None:
        """The model's reply, or None if it gave no usable one. Raises `RunStopped` when no request can succeed."""
        account = current_account()
        ledger = account.ledger
        ledger.clients[self] = None
        schema_text = json.dumps(strict_schema(reply))
        key = digest(self.model, self.api_base, self.params, list(messages), schema_text)
        if answer := self._in_flight.get(key):
            self._count(cache_hits=1)
        else:
            with charged_to(account.name):  # which ties the request to this run, however long it queues
                answer = self._in_flight[key] = background.submit(self._answer(key, tuple(messages), reply))
            answer.add_done_callback(lambda _: self._in_flight.pop(key))
            ledger.watch(answer)
        # Shielded, so that a reply that is paid for reaches the cache even if its caller has left.
        text = await asyncio.shield(asyncio.wrap_future(answer))
        return None if text is None else parse(text, reply)

    @property
    def priced(self) -> bool:
        """Whether the model's price is known. If not, `usage.dollars` stays 0."""
        return self._prices is not None

    def cost(self, input_tokens: float, output_tokens: float) -> float | None:
        """Dollars at list price, or None where that is unknown."""
        return self._prices and (input_tokens * self._prices[0] + output_tokens * self._prices[1]) / 1e6

    @functools.cached_property
    def _prices(self) -> tuple[float, float] | None:
        if self.input_price is None or self.output_price is None:
            return worker.prices(self.model).result()
        return self.input_price, self.output_price

    async def _answer(self, key: str, messages: tuple[Message, ...], reply: type[BaseModel]) -> str | None:
        if (cached := self._replies.get(key)) and parse(cached, reply) is not None:
            self._count(cache_hits=1)
            self._given_up.append(False)
            return cached
        result = await self._persist(messages, reply)
        self._given_up.append(result.fault is not None)
        if result.fault is None:
            self._replies.put(key, result.text)
            return result.text
        self._count(failures=1)
        if sum(self._given_up) > _WINDOW / 2:
            raise RunStopped(f"{self.model}: most recent requests got no usable reply. The last: {result.text}")
        self._warn_once(result, "A request was given up, and more like it are only counted")
        return None

    async def _persist(self, messages: tuple[Message, ...], reply: type[BaseModel]) -> Result:
        """The retry policy."""
        schema: type[BaseModel] | None = reply
        waits, attempts_left, started = self._waits(), self.attempts, time.monotonic()
        while True:
            result = await self._call(messages, schema)
            if result.fault is None and parse(result.text, reply) is None:
                result = Result("the reply was not the JSON that was asked for", Fault.MALFORMED)
            match result.fault:
                case None | Fault.REFUSED:
                    return result
                case Fault.REJECTED if schema:  # providers refuse a large schema, and some do not say why
                    await self._until_available()
                    self._warn_once(result, "Asking again with the schema in the prompt")
                    messages, schema = _spell_out(messages, reply), None
                case Fault.REJECTED:
                    return result
                case Fault.THROTTLED:
                    last_sign_of_life = max(started, self._answered_at or 0)
                    await self._wait(result, next(waits), since=last_sign_of_life)
                case _:
                    attempts_left -= 1
                    may_be_an_outage = result.fault is Fault.UNAVAILABLE
                    next_is_the_last = attempts_left == min(1, self.attempts - 1)
                    if may_be_an_outage and next_is_the_last:
                        await self._until_available()  # an outage must not use up the last attempt
                    if not attempts_left:
                        return result
                    if may_be_an_outage:
                        asked_for = min(result.retry_after, self.patience)
                        await asyncio.sleep(max(next(waits), asked_for))
            self._count(retries=1)

    async def _until_available(self) -> None:
        """Tells a bad request from a bad service: returns once a trivial request succeeds, or stops the run."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._keep_probing())
        await self._probe

    async def _keep_probing(self) -> None:
        waits, started = self._waits(), time.monotonic()
        while (result := await self._call((PROBE,), None)).fault not in (None, Fault.MALFORMED):
            never_worked = self._answered_at is None and result.fault is Fault.UNAVAILABLE
            if never_worked or result.fault not in (Fault.UNAVAILABLE, Fault.THROTTLED):
                raise RunStopped(f"{self.model}: {result.text}")
            self._warn_once(result, f"Waiting up to {self.patience:g} s for the service")
            await self._wait(result, next(waits), since=started)

    async def _wait(self, result: Result, seconds: float, since: float) -> None:
        left = since + self.patience - time.monotonic()
        if left <= max(result.retry_after, 0):
            raise RunStopped(f"{self.model} is out of service for longer than {self.patience:g} s: {result.text}")
        await asyncio.sleep(max(min(seconds, left), result.retry_after))

    def _waits(self) -> Iterator[float]:
        wait = self.backoff
        while True:
            yield wait * _jitter.uniform(0.5, 1)
            wait = min(2 * wait, _LONGEST_WAIT)

    async def _call(self, messages: tuple[Message, ...], reply: type[BaseModel] | None) -> Result:
        """One attempt, within the limits and on the account."""
        schema = strict_schema(reply) if reply else None
        sent, secrets = for_a_call(self.model, {"api_base": self.api_base, "params": self.params})
        call = Call(self.model, sent["api_base"], self._key(), messages, schema, sent["params"], self.timeout, secrets)
        reservation = current_account().ledger.reserve(lambda: self._most_dollars(messages))
        async with self._slots, self._pace, reservation:
            result = await asyncio.wrap_future(worker.complete(call))
            self._pay(result)
        if result.fault is Fault.FATAL:
            raise RunStopped(f"{self.model}: {result.text}")
        if result.fault in (None, Fault.MALFORMED):
            self._answered_at = time.monotonic()
        return result

    def _most_dollars(self, messages: tuple[Message, ...]) -> float:
        """A generous guess at one call's cost. The first call has none, and so goes alone."""
        input_tokens = sum(len(message["content"].encode(errors="replace")) for message in messages) / 2
        at_list_price = self.cost(input_tokens, 2 * self._longest_reply or _UNKNOWN_REPLY_TOKENS)
        if at_list_price is None:
            raise InputError(f"model.budget needs the price of {self.model}: set its input_price and output_price.")
        return math.inf if self._dearest_call is None else max(at_list_price, self._dearest_call)

    def _pay(self, result: Result) -> None:
        tokens = {"input_tokens": result.input_tokens, "output_tokens": result.output_tokens}
        own_price = None if self.input_price is None else self.cost(**tokens)
        dollars = result.dollars if own_price is None else own_price
        self._dearest_call = max(self._dearest_call or 0.0, dollars)
        self._longest_reply = max(self._longest_reply, result.output_tokens)
        self._count(calls=1, seconds=result.seconds, dollars=dollars, **tokens)

    def _count(self, **amounts: float) -> None:
        self.usage.add(amounts)
        account = current_account()
        account.ledger.enter(account.name, amounts)

    def _key(self) -> str | None:
        if self.api_key_env is None:
            return None
        if key := os.environ.get(self.api_key_env, "").strip():
            return key
        raise RunStopped(f"{self.model}: the environment variable {self.api_key_env} is not set")

    def _warn_once(self, result: Result, consequence: str) -> None:
        if (result.fault, consequence) not in self._warned:
            self._warned.add((result.fault, consequence))
            log.warning("%s: %s. %s.", self.model, result.text, consequence)


def _spell_out(messages: tuple[Message, ...], reply: type[BaseModel]) -> tuple[Message, ...]:
    first, *rest = messages
    request = f"\n\nReply with nothing but JSON that follows this schema: {json.dumps(strict_schema(reply))}"
    return {"role": first["role"], "content": first["content"] + request}, *rest
