"""Calls a function, and gives up on it after a time."""

import contextlib
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")
# Not SIGALRM, which verifiers such as math_verify use for limits of their own.
SIGNAL = signal.SIGRTMAX - 1


class OutOfTime(BaseException):
    """No Exception, so that it passes through a function that catches those."""


def result_within(seconds: float, future: Future[T]) -> T:
    if not wait([future], seconds or None).done:
        raise OutOfTime
    return future.result()


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """Raises OutOfTime after `seconds`, unless that is 0."""
    if not seconds:
        return function()
    if threading.current_thread() is threading.main_thread():
        return _call_and_interrupt(seconds, function)
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return result_within(seconds, future)


def _call_and_interrupt(seconds: float, function: Callable[[], T]) -> T:
    """The function stays on the main thread, where alone it may use signals."""
    running, ended, main = True, threading.Event(), threading.get_ident()

    def interrupt(*_: object) -> None:
        if running:
            raise OutOfTime

    def watch() -> None:
        pause = seconds
        while not ended.wait(pause):
            signal.pthread_kill(main, SIGNAL)
            pause = 1  # again, in case the function caught it

    usual = signal.signal(SIGNAL, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        return function()
    finally:
        running = False
        ended.set()
        with contextlib.suppress(RuntimeError):  # it was interrupted as it started
            watcher.join()
        signal.signal(SIGNAL, usual)
