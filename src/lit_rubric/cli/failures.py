"""Ends a command with one line and an exit code, where a traceback would tell the user nothing."""

import contextlib
import errno
import os
import select
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

from ..errors import InputError, RunStopped

_OF_A_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)
_OUTPUT = 1


@contextlib.contextmanager
def in_one_line() -> Iterator[None]:
    try:
        with _tensorboards_errors_raised_here(), contextlib.ExitStack() as at_the_end:
            at_the_end.callback(sys.stdout.flush)  # so that a closed pipe shows here
            yield
    except InputError as error:
        _leave(str(error), 1 if _is_a_disks(error.__cause__) else 2)
    except RunStopped as error:
        _leave(str(error), 1)
    except OSError as error:
        if isinstance(error, BrokenPipeError) and _nobody_reads_the_output():
            os.dup2(os.open(os.devnull, os.O_WRONLY), _OUTPUT)  # or Python complains as it exits
            sys.exit(128 + signal.SIGPIPE)
        if not (error.filename or _is_a_disks(error)):
            raise  # such as a lost connection in the user's own judge
        _leave(f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror), 1)


def _is_a_disks(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in _OF_A_DISK


def _nobody_reads_the_output() -> bool:
    """As after `| head`."""
    watch = select.poll()
    watch.register(_OUTPUT, select.POLLERR)
    return bool(watch.poll(0))


def _leave(message: str, code: int) -> NoReturn:
    print(f"lit-rubric: {' '.join(message.split())}", file=sys.stderr)
    sys.exit(code)


@contextlib.contextmanager
def _tensorboards_errors_raised_here() -> Iterator[None]:
    """Its writer's thread prints a traceback, and the next write, if one comes, fails with no word of the file."""
    usual_hook, failures = threading.excepthook, list[OSError]()

    def hook(failure: Any) -> None:
        writer = getattr(failure.thread, "_record_writer", None)
        if writer and isinstance(failure.exc_value, OSError):
            failure.exc_value.filename = os.fsdecode(writer._writer.filename)
            failures.append(failure.exc_value)
        else:
            usual_hook(failure)

    threading.excepthook = hook
    try:
        yield
    finally:
        for thread in threading.enumerate():
            if hasattr(thread, "_record_writer") and getattr(thread, "exception", None):
                thread.join()  # it is on its way to the hook
        threading.excepthook = usual_hook
        if failures:
            raise failures[0]
