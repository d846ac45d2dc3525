"""The errors that a user can act on. The command line shows each as one line, with no traceback."""


class InputError(ValueError):
    """A setting, a file or a callback's answer is wrong. The message names it."""


class RunStopped(RuntimeError):
    """Training cannot go on for now: a refused key, an outage, a spent budget. A checkpoint is saved first."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)
