"""The one event loop on which judges wait for their replies while the training thread computes."""

import asyncio
import functools
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_THREAD_NAME = "lit-rubric-loop"
_jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True).start()
    return loop


def submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop())


def wait(future: Future[T]) -> T:
    """Blocks for a result, and meanwhile does the work that coroutines hand to `compute`."""
    future.add_done_callback(lambda _: _jobs.put(lambda: None))
    while not future.done():
        _jobs.get()()
    return future.result()


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    return wait(submit(coroutine))


async def compute(function: Callable[[], T]) -> T:
    """Runs a local model on the training thread, when that next waits.

    On a thread of its own it would fight the policy for the cores, and break the capture of a CUDA graph.
    """
    if threading.current_thread().name != _THREAD_NAME:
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
