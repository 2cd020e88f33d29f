"""Ends a rank that is stuck, as in a peer's kernel that has no time-out of its own."""

import faulthandler
import os
from collections.abc import Callable


class Watchdog:
    def __init__(self, seconds: float, on_turn: Callable[[str], object] = lambda _: None) -> None:
        self.seconds, self.on_turn = seconds, on_turn
        # Ranks time out together, and their tracebacks would mingle letter by letter.
        self.output = 2 if os.environ["RANK"] == "0" else os.open(os.devnull, os.O_WRONLY)

    def turn(self, kind: str) -> None:
        """A contender of this kind runs next. If no turn follows in time, the process ends."""
        self.on_turn(kind)
        faulthandler.dump_traceback_later(self.seconds, file=self.output, exit=True)
