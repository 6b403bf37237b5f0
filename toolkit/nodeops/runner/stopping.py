"""Turn any number of SIGINTs and SIGTERMs into one interrupt of the running cell.

`apply` answers an interrupt by cleaning up, which a second one could cut short. A kernel ignores
interrupts between cells, so one that comes then is held until the next cell has begun.
"""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Stop:
    def __init__(self) -> None:
        self.asked = False
        self.interrupt: Callable[[], object] = lambda: None
        self._in_cell = False
        self._unsent = [True]  # popping is atomic, even against a signal handler

    def cell_began(self) -> None:
        self._in_cell = True
        self._deliver()

    def cell_ended(self) -> None:
        self._in_cell = False

    def ask(self, *_: object) -> None:
        if self.asked:
            with suppress(OSError):  # unbuffered, since the signal may have come in the middle of a print
                os.write(2, b"Still stopping. The record is written when the clean-up is over.\n")
        self.asked = True
        self._deliver()

    def _deliver(self) -> None:
        with suppress(IndexError, ProcessLookupError):
            if self.asked and self._in_cell and self._unsent.pop():
                self.interrupt()


@contextmanager
def on_signals() -> Iterator[Stop]:
    """A hang-up stops the run too, unless `nohup` has said otherwise."""
    stop = Stop()
    wanted = [n for n in _SIGNALS if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, stop.ask) for number in wanted}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
