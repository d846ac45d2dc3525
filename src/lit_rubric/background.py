"""The one event loop on which judges wait for their replies while the training thread computes."""

import asyncio
import contextvars
import functools
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from .errors import require

T = TypeVar("T")

_THREAD_NAME = "lit-rubric-loop"
_starting = threading.Lock()


@dataclass(frozen=True, eq=False)
class _Job:
    work: Callable[[], None]
    causes: tuple["_Job", ...]
    """The jobs that are waiting for it, outermost first."""


_running_jobs: ContextVar[tuple[_Job, ...]] = ContextVar("running_jobs", default=())


class _Jobs:
    """Work for the threads that wait. One does it at a time, since a local model's tokenizer is not thread-safe."""

    def __init__(self) -> None:
        self._queue: deque[_Job] = deque()
        self._worker: threading.Thread | None = None
        self._changed = threading.Condition()

    def put(self, work: Callable[[], None]) -> None:
        """It runs in the caller's context, and so on the caller's account."""
        context = contextvars.copy_context()
        job = _Job(functools.partial(context.run, work), _running_jobs.get())
        context.run(_running_jobs.set, (*job.causes, job))
        with self._changed:
            self._queue.append(job)
            self._changed.notify_all()

    def work_until(self, future: Future[Any]) -> None:
        this_thread, running = threading.current_thread(), _running_jobs.get()

        def next_job() -> _Job | None:
            if self._worker is this_thread:
                # A job that waits does only what it caused, or each one queued would nest inside the one before.
                return next((job for job in self._queue if job.causes[: len(running)] == running), None)
            return self._queue[0] if self._queue and self._worker is None else None

        future.add_done_callback(lambda _: self._wake())
        while True:
            with self._changed:
                self._changed.wait_for(lambda: future.done() or next_job())
                if future.done() or (job := next_job()) is None:
                    return
                self._queue.remove(job)
                outer_worker, self._worker = self._worker, this_thread
            try:
                job.work()
            finally:
                self._worker = outer_worker
                self._wake()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


_jobs = _Jobs()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True).start()
    return loop


def _on_the_loop() -> bool:
    return threading.current_thread().name == _THREAD_NAME


def submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    with _starting:  # or two threads that come first could each start a loop
        loop = _loop()
    return asyncio.run_coroutine_threadsafe(coroutine, loop)


def wait(future: Future[T]) -> T:
    """Blocks for a result, and meanwhile does the work that coroutines hand to `compute`. Any thread may wait."""
    require(
        not _on_the_loop(),
        "A blocking call, such as regrade, inside `async bonus` or `async grade` would stop the event loop that it "
        "waits for. Write `await lit_rubric.background.compute(lambda: regrade(groups, judge))`.",
    )
    _jobs.work_until(future)
    return future.result()


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    return wait(submit(coroutine))


async def compute(function: Callable[[], T]) -> T:
    """Runs a local model, or any call that blocks, on the training thread when that next waits.

    On a thread of its own it would fight the policy for the cores, and break the capture of a CUDA graph.
    """
    if not _on_the_loop():
        return function()
    result: Future[T] = Future()

    def job() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

    _jobs.put(job)
    return await asyncio.wrap_future(result)
