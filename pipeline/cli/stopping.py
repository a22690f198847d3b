"""Turns a signal that asks a command to stop into an exception, so that every cleanup runs."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RETRY_SECONDS = 0.01


class Stopped(BaseException):
    """A signal has asked the command to stop. Not an Exception, so that no handler catches it."""


@contextmanager
def stop_on_signals() -> Iterator[None]:
    """Turns the first stop signal into `Stopped`, so that every cleanup runs.

    Later signals are ignored, and so cannot cut a cleanup short.
    """
    stops: list[Stopped] = []
    usual_hook = sys.unraisablehook

    def stop(number: int, _frame: object) -> NoReturn:
        for ignored in _STOP_SIGNALS:
            signal.signal(ignored, signal.SIG_IGN)
        stops.append(Stopped(f"stopped by {signal.Signals(number).name}"))
        raise stops[0]

    def on_unraisable(dropped: "sys.UnraisableHookArgs") -> None:
        """Raises `Stopped` again later if Python dropped it, as it does in a `__del__`."""
        if isinstance(dropped.exc_value, Stopped):
            signal.signal(signal.SIGALRM, stop_again)
            signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS, _RETRY_SECONDS)
        else:
            usual_hook(dropped)

    def stop_again(_number: int, _frame: object) -> None:
        is_cleaning_up = sys.exception() is not None
        if not is_cleaning_up:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise stops[0]

    sys.unraisablehook = on_unraisable
    for number in _STOP_SIGNALS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, stop)
    try:
        yield
    except Exception as error:
        # Native code that a signal interrupts may raise an error of its own in place of ours.
        if stops:
            raise stops[0] from error
        raise
    finally:
        sys.unraisablehook = usual_hook
        if stops:
            signal.setitimer(signal.ITIMER_REAL, 0)
