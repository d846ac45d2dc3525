"""Ends a command with one line and an exit code, where a traceback would tell the user nothing."""

import contextlib
import errno
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

from ..errors import InputError, RunStopped

_OF_A_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


@contextlib.contextmanager
def in_one_line() -> Iterator[None]:
    try:
        with _tensorboards_errors_raised_here():
            yield
        sys.stdout.flush()
    except InputError as error:
        _leave(str(error), 2)
    except RunStopped as error:
        _leave(str(error), 1)
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        if error.filename is None and error.errno not in _OF_A_DISK:
            raise  # such as a lost connection in the user's own judge
        _leave(f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror), 1)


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
