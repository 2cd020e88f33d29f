"""Ends a rank that is stuck, as in a peer's kernel that has no time-out of its own."""

import faulthandler
from collections.abc import Callable


class Watchdog:
    def __init__(self, seconds: float, on_turn: Callable[[str], object] = lambda _: None) -> None:
        self.seconds, self.on_turn = seconds, on_turn

    def turn(self, kind: str) -> None:
        """A contender of this kind runs next. If no turn follows in time, the process ends."""
        self.on_turn(kind)
        faulthandler.dump_traceback_later(self.seconds, exit=True)
