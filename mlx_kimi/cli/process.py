"""What a command's process needs beside its work: signals, and standard streams that may be closed or full."""

import errno
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP. It saves whatever Ctrl-C would, but always ends the command."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Ended by {signal.Signals(number).name}.")
        self.number = number


class _Stdout(io.FileIO):
    """Standard output, on which a failed write ends the command with a message."""

    has_failed = False

    def write(self, data: Any, /) -> int:
        try:
            return len(data) if self.has_failed else super().write(data)
        except OSError as error:
            self.has_failed = True  # Python flushes once more as it exits.
            if error.errno == errno.EPIPE:  # The reader has seen enough, as `head` does.
                raise SystemExit(128 + signal.SIGPIPE) from error
            reason = "it is closed" if error.errno == errno.EBADF else error.strerror
            raise click.ClickException(f"Cannot write to standard output: {reason}.") from error


class _Stderr(io.FileIO):
    """Standard error, on which a failed write is dropped: progress is not worth a reply."""

    def write(self, data: Any, /) -> int:
        with suppress(OSError):
            return super().write(data)
        return len(data)


def run(command: Callable[[], object]) -> None:
    """Runs a click command as the whole of this process."""
    _guard_streams()
    received: list[int] = []
    times: list[float] = []

    def interrupt(number: int, _frame: object) -> None:
        is_ending = any(earlier != signal.SIGINT for earlier in received)
        if is_ending and number != signal.SIGINT:  # A terminal that closes sends two, and a save is under way.
            return
        received.append(number)
        times.append(time.monotonic())
        raise KeyboardInterrupt if number == signal.SIGINT else Terminated(number)

    def on_unraisable(unraisable: Any) -> None:
        """An interrupt that lands in a finalizer is lost, so it is sent again."""
        if isinstance(unraisable.exc_value, KeyboardInterrupt) and received:
            threading.Timer(0.01, os.kill, (os.getpid(), received.pop())).start()
        else:
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = on_unraisable
    # A signal that is ignored, as SIGHUP is under `nohup`, stays so.
    handled = [number for number in _ENDING_SIGNALS if signal.getsignal(number) is signal.SIG_DFL]
    try:
        try:
            for number in handled:
                signal.signal(number, interrupt)
            command()
        finally:
            for number in handled:
                signal.signal(number, signal.SIG_DFL)
            sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (KeyboardInterrupt, Exception) as error:
        # An extension that is interrupted as it is imported raises what it likes.
        if not (received and (isinstance(error, KeyboardInterrupt) or time.monotonic() < times[-1] + 1)):
            raise
        sys.exit(128 + received[-1])


def _guard_streams() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # It is closed, and the next file to be opened would take its descriptor.
            setattr(sys, name, open(os.open(os.devnull, os.O_RDONLY), encoding="utf-8", closefd=False))  # noqa: SIM115
    for name, kind, errors in (("stdout", _Stdout, "replace"), ("stderr", _Stderr, "backslashreplace")):
        stream = getattr(sys, name)
        buffer = io.BufferedWriter(kind(stream.fileno(), "w", closefd=False))
        encoding = "utf-8" if stream.encoding == "ascii" else stream.encoding  # ASCII means that no locale is set.
        setattr(sys, name, io.TextIOWrapper(buffer, encoding, errors, line_buffering=True))
