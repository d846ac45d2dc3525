"""The one event loop on which judges wait for their replies while the training thread computes."""

import asyncio
import functools
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from .errors import require

T = TypeVar("T")

_THREAD_NAME = "lit-rubric-loop"
_starting = threading.Lock()


class _Jobs:
    """Work for the threads that wait. One does it at a time, since a local model's tokenizer is not thread-safe."""

    def __init__(self) -> None:
        self._queue: deque[Callable[[], None]] = deque()
        self._worker: threading.Thread | None = None
        self._changed = threading.Condition()

    def put(self, job: Callable[[], None]) -> None:
        with self._changed:
            self._queue.append(job)
            self._changed.notify_all()

    def work_until(self, future: Future[Any]) -> None:
        this_thread = threading.current_thread()

        def may_work() -> bool:
            return bool(self._queue) and self._worker in (None, this_thread)  # a job may itself wait

        future.add_done_callback(lambda _: self._wake())
        while True:
            with self._changed:
                self._changed.wait_for(lambda: future.done() or may_work())
                if future.done():
                    return
                job = self._queue.popleft()
                outer_worker, self._worker = self._worker, this_thread
            try:
                job()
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
