"""A drive's speed, measured on the reads that it is given."""

import statistics
import threading
import time

STALL = 5.0  # seconds without an answer
SLOW_FACTOR, SLOW_SECONDS, SLOW_RUN = 4, 0.02, 8  # so many reads in a row, each this much slower than usual
_AVERAGED = 16  # reads
_TRIAL = 5  # reads before a drive is judged, by their median: the first may have to wake it
_RETRIAL = 50  # a drive that is passed over gets a read after this many times its own time for one, or after a second


class Gauge:
    """Reads that overlap share the drive, so each is charged its part of the time for which they do."""

    def __init__(self) -> None:
        self.bytes_read = 0
        self._lock = threading.Lock()  # taken by readers alone
        self._under_way, self._clock, self._changed = 0, 0.0, 0.0
        self._count, self._seconds, self._size, self._slow = 0, 0.0, 0.0, 0
        self._silence = self._last_seen = 0.0
        self._trial: list[float] = []

    @property
    def speed(self) -> float:
        return self._size / self._seconds if self._seconds else 0.0

    def seconds_for(self, reads: int) -> float:
        """A drive that has not had its trial comes first, until it has."""
        if self._count < _TRIAL:
            return (reads + self._count - _TRIAL) * 1e-3
        return 0.0 if reads == 1 and self._is_stale() else reads * self._seconds

    def trouble(self, waited: float = 0.0) -> str | None:
        """Silence is counted in the time `waited` for it, since a clock would also count a process that was stopped."""
        self._silence = self._silence + waited if self._under_way and self._changed == self._last_seen else 0.0
        self._last_seen = self._changed
        if self._silence > STALL:
            return f"It has not answered for {STALL:g} seconds."
        return f"It has slowed to less than 1/{SLOW_FACTOR} of its speed." if self._slow >= SLOW_RUN else None

    def begin(self) -> float:
        with self._lock:
            if self._is_stale():  # so that the next reads count for more
                self._count = min(self._count, _TRIAL)
            return self._change(1)

    def end(self, began: float, size: int) -> None:
        with self._lock:
            seconds = self._change(-1) - began
            self.bytes_read += size
            slow = self._count >= _TRIAL and seconds > SLOW_FACTOR * self._seconds + SLOW_SECONDS
            self._slow = self._slow + 1 if slow else 0
            if size and not 0 < self._slow <= SLOW_RUN:  # a hiccup is not its speed
                self._count += 1
                self._seconds += (seconds - self._seconds) / min(self._count, _AVERAGED)
                self._size += (size - self._size) / min(self._count, _AVERAGED)
                if len(self._trial) < _TRIAL:
                    self._trial.append(seconds)
                    self._seconds = statistics.median(self._trial)

    def _is_stale(self) -> bool:
        return not self._under_way and time.perf_counter() - self._changed > max(1, _RETRIAL * self._seconds)

    def _change(self, by: int) -> float:
        now = time.perf_counter()
        self._clock += (now - self._changed) / self._under_way if self._under_way else 0.0
        self._changed = now
        self._under_way += by
        return self._clock
