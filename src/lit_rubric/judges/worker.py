"""A process for litellm, which would otherwise take the interpreter lock from the training thread at every call."""

import asyncio
import itertools
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import Future
from contextlib import suppress
from typing import IO, Any

from ..errors import RunStopped
from .wire import Call, Result, Retirement

# Without these, importing litellm downloads tables and reads .env files.
_OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",
}


def complete(call: Call) -> Future[Result]:
    return _submit("complete", call)


def prices(model: str) -> Future[tuple[float, float] | None]:
    return _submit("prices", model)


def retirement(model: str) -> Future[Retirement | None]:
    return _submit("retirement", model)


class _Worker:
    """The parent's end. The process leaves when its input closes, so it never outlives a run that is killed."""

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_OFFLINE | os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # a first Ctrl-C finishes the step, which needs its verdicts
        )
        self.pending: dict[int, Future[Any]] = {}
        threading.Thread(target=self._receive, name="lit-rubric-replies", daemon=True).start()

    def send(self, function: str, argument: object) -> Future[Any]:
        assert self.process.stdin
        number = next(_numbers)
        future = self.pending[number] = Future()
        future.set_running_or_notify_cancel()
        with suppress(BrokenPipeError):  # _receive fails the future
            _write(self.process.stdin, (number, function, argument))
        return future

    def _receive(self) -> None:
        global _worker
        assert self.process.stdout
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                number, result = pickle.load(self.process.stdout)
                self.pending.pop(number).set_result(result)
        with _lock:
            _worker = None
        for future in self.pending.values():
            future.set_exception(RunStopped(f"litellm's process ended with exit code {self.process.wait()}"))


_worker: _Worker | None = None
_lock = threading.Lock()
_numbers = itertools.count()


def _submit(function: str, argument: object) -> Future[Any]:
    global _worker
    with _lock:
        _worker = _worker or _Worker()
        return _worker.send(function, argument)


def _write(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


async def _serve(replies: IO[bytes]) -> None:
    from . import provider

    async def answer(number: int, function: str, argument: object) -> None:
        _write(replies, (number, await getattr(provider, function)(argument)))

    try:
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(answer(*await asyncio.to_thread(pickle.load, sys.stdin.buffer)))
    except* (EOFError, BrokenPipeError, pickle.UnpicklingError):
        os._exit(0)  # the run is over
    finally:
        traceback.print_exc()
        os._exit(1)  # an orderly exit would wait for the thread that reads


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # schedulers signal every process of a job
    logging.disable()  # litellm's logs can quote a key
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # a stray print must not land among the replies
    asyncio.run(_serve(pipe))
