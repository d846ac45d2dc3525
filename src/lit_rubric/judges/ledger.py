"""What a run's API calls cost. Every `LLM` enters its own calls here, wherever it is held."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .. import background
from ..errors import RunStopped
from ..files import append_line, read_lines, write_lines

log = logging.getLogger(__name__)

Totals = Mapping[str, Mapping[str, float]]
"""Each account's `Usage`, as plain values."""


@dataclass
class Usage:
    calls: int = 0
    """Every attempt sent."""
    cache_hits: int = 0
    """Requests answered from the cache, or by an identical one in flight."""
    retries: int = 0
    failures: int = 0
    """Requests given up."""
    input_tokens: int = 0
    output_tokens: int = 0
    dollars: float = 0.0
    seconds: float = 0.0
    """Latency, summed over the calls."""

    def add(self, amounts: Mapping[str, float]) -> None:
        for name, amount in amounts.items():
            setattr(self, name, getattr(self, name) + amount)


class Ledger:
    """One run's accounts and its budget. Calls are entered on the judges' event loop."""

    def __init__(self, budget: float | None = None) -> None:
        self.budget = budget
        self.clients: dict[Any, None] = {}
        """Every `LLM` that has been asked, in order."""
        self._accounts: defaultdict[str, Usage] = defaultdict(Usage)
        self._journal: Path | None = None
        self._requests: set[Future[Any]] = set()
        self._in_flight: list[float] = []
        """The most that each call under way is expected to cost."""
        self._call_ended = asyncio.Condition()
        self._closed = False
        self._outer_account: Account | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a finished run needs its totals, and none of the event loop's objects."""
        return vars(self) | {"clients": {}, "_requests": set(), "_call_ended": None, "_outer_account": None}

    @property
    def dollars(self) -> float:
        return sum(usage.dollars for usage in list(self._accounts.values()))

    def totals(self) -> dict[str, dict[str, float]]:
        return {name: asdict(usage) for name, usage in list(self._accounts.items())}

    def open(self) -> None:
        """From now on, the calls that this thread causes are entered here, as are those of threads with no run."""
        self._outer_account = _account.get()
        _account.set(Account(self, "other"))
        _open_ledgers.append(self)

    def keep_journal(self, path: Path, earlier: Totals) -> None:
        """Adds what the run spent before, and from now on writes each entry down, so that a kill loses none."""
        for name, amounts in earlier.items():
            self._accounts[name].add(amounts)
        write_lines(path, ({"account": name, **usage} for name, usage in self.totals().items()))
        self._journal = path

    def close(self, wait_for_calls: bool = True) -> None:
        """Lets no further call start. Those under way are paid for, so their replies are awaited and counted."""
        self._closed = True
        if self in _open_ledgers:
            _open_ledgers.remove(self)
            _account.set(self._outer_account)
        if self._requests and wait_for_calls:
            drained = background.submit(self._drain())
            if wait([drained], timeout=2).not_done:
                log.info("Waiting for the replies to %d calls that are paid for.", len(self._in_flight))
            drained.result()
        for request in list(self._requests):
            request.cancel()

    def check_budget(self) -> None:
        if self.budget is not None and self.dollars >= self.budget:
            spent = f"The judges have cost ${self.dollars:.2f}, and model.budget is ${self.budget:.2f}."
            raise RunStopped(f"{spent} To go on, resume with a higher --model.budget.")

    def watch(self, request: Future[Any]) -> None:
        """So that it ends with the run."""
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)

    @contextlib.asynccontextmanager
    async def reserve(self, most_dollars: Callable[[], float]) -> AsyncIterator[None]:
        """Holds a call back until the budget covers it beside those under way. Near the end they go one by one."""

        def may_start() -> bool:
            if self.budget is None or self._closed or not self._in_flight:
                return True
            return self.dollars + sum(self._in_flight) + most_dollars() <= self.budget

        async with self._call_ended:
            await self._call_ended.wait_for(may_start)
            if self._closed:
                raise RunStopped("The run has ended.")
            self.check_budget()
            reserved = 0.0 if self.budget is None else most_dollars()
            self._in_flight.append(reserved)
        try:
            yield
        finally:
            self._in_flight.remove(reserved)
            async with self._call_ended:
                self._call_ended.notify_all()

    def enter(self, account: str, amounts: Mapping[str, float]) -> None:
        self._accounts[account].add(amounts)
        if self._journal:
            append_line(self._journal, {"account": account, **amounts})

    async def _drain(self) -> None:
        async with self._call_ended:
            await self._call_ended.wait_for(lambda: not self._in_flight)


def read_journal(path: Path) -> Totals:
    ledger = Ledger()
    for entry in read_lines(path):
        ledger.enter(entry.pop("account"), entry)
    return ledger.totals()


@dataclass(frozen=True)
class Account:
    ledger: Ledger
    name: str


_open_ledgers: list[Ledger] = []
_account: ContextVar[Account | None] = ContextVar("account", default=None)


@contextlib.contextmanager
def charged_to(name: str) -> Iterator[None]:
    """Calls that are made or submitted inside go to this account, which the metrics show under judge/NAME/."""
    token = _account.set(Account(current_account().ledger, name))
    try:
        yield
    finally:
        _account.reset(token)


def current_account() -> Account:
    """Outside any run, calls go to a ledger that nobody reads."""
    return _account.get() or Account(_open_ledgers[-1] if _open_ledgers else Ledger(), "other")
