"""Makes a first Ctrl-C finish the step. Lightning stops between two steps on SIGTERM, but within one on Ctrl-C."""

import os
import signal
import threading
from types import FrameType
from typing import Any


class GentleInterrupt:
    def __init__(self) -> None:
        self.exit_code = 128 + signal.SIGTERM
        self._outer_handler: Any = None

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._outer_handler = signal.signal(signal.SIGINT, self._finish_the_step)

    def remove(self) -> None:
        if self._outer_handler is not None:
            signal.signal(signal.SIGINT, self._outer_handler)
        self._outer_handler = None

    def _finish_the_step(self, number: int, frame: FrameType | None) -> None:
        self.exit_code = 128 + signal.SIGINT
        self.remove()
        os.write(2, b"\nFinishing this step, then saving. Press Ctrl-C again to quit at once.\n")
        signal.raise_signal(signal.SIGTERM)
