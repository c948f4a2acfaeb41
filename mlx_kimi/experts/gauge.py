"""Measures a drive's speed from the reads that it serves, and notices when it stalls or slows down."""

import statistics
import threading
import time

STALL_SECONDS = 5.0  # A busy drive that finishes no read for this long has stalled.
# A read is slow if it takes more than SLOW_FACTOR times the average, plus SLOW_MARGIN_SECONDS.
SLOW_FACTOR = 4
SLOW_MARGIN_SECONDS = 0.02
SLOW_STREAK = 8  # A drive has slowed down after this many slow reads in a row.
_AVERAGED_READS = 16  # the length of the moving averages
_TRIAL_READS = 5  # A drive is first judged by the median of this many reads, since the first may have to wake it.
_STALE_FACTOR = 50  # An idle drive is measured again after this many times its time for a read, and at least a second.


class Gauge:
    """One drive's speedometer. Reader threads call `begin` and `end` around each read.

    Reads that overlap share the drive, so they are timed by a clock that runs at 1/n speed while n are in flight.
    """

    def __init__(self) -> None:
        self.bytes_read = 0
        self._lock = threading.Lock()  # Only reader threads take it.
        self._in_flight = 0
        self._shared_clock = 0.0
        self._last_event = 0.0  # when a read last began or ended
        self._num_measured = 0
        self._mean_seconds = 0.0
        self._mean_bytes = 0.0
        self._slow_streak = 0
        self._trial_seconds: list[float] = []
        # Only `detect_fault` uses these two.
        self._silent_seconds = 0.0
        self._last_event_seen = 0.0

    @property
    def speed(self) -> float:
        """The recent speed while the drive was busy, in bytes per second."""
        return self._mean_bytes / self._mean_seconds if self._mean_seconds else 0.0

    def seconds_for(self, reads: int) -> float:
        """Estimates the time for this many reads, so that the next read can go to the drive with the lowest estimate.

        A drive that needs measuring, because it is new or has been idle, reports a time near zero so that it is chosen.
        """
        if self._num_measured < _TRIAL_READS:
            return (reads + self._num_measured - _TRIAL_READS) * 1e-3
        if reads == 1 and self._is_stale():
            return 0.0
        return reads * self._mean_seconds

    def detect_fault(self, waited: float = 0.0) -> str | None:
        """Returns a sentence for the user if the drive has stalled or slowed down, and otherwise None.

        A stall is timed by adding up `waited`, the seconds that the caller has just spent waiting. A clock would also
        count time during which the process was stopped.
        """
        if self._in_flight and self._last_event == self._last_event_seen:
            self._silent_seconds += waited
        else:
            self._silent_seconds = 0.0
        self._last_event_seen = self._last_event
        if self._silent_seconds > STALL_SECONDS:
            return f"It has not answered for {STALL_SECONDS:g} seconds."
        if self._slow_streak >= SLOW_STREAK:
            return f"It has slowed to less than 1/{SLOW_FACTOR} of its speed."
        return None

    def begin(self) -> float:
        """Records the start of a read. Returns the start time to give to `end`."""
        with self._lock:
            if self._is_stale():  # Shorten the averages' memory, so that the next reads count for more.
                self._num_measured = min(self._num_measured, _TRIAL_READS)
            return self._advance_clock(1)

    def end(self, began: float, size: int) -> None:
        """Records the end of a read of `size` bytes. A read that failed has a size of 0."""
        with self._lock:
            seconds = self._advance_clock(-1) - began
            self.bytes_read += size
            slow_seconds = SLOW_FACTOR * self._mean_seconds + SLOW_MARGIN_SECONDS
            is_slow = self._num_measured >= _TRIAL_READS and seconds > slow_seconds
            self._slow_streak = self._slow_streak + 1 if is_slow else 0
            is_hiccup = 0 < self._slow_streak <= SLOW_STREAK  # A few slow reads say nothing of the drive's speed.
            if size and not is_hiccup:
                self._num_measured += 1
                length = min(self._num_measured, _AVERAGED_READS)
                self._mean_seconds += (seconds - self._mean_seconds) / length
                self._mean_bytes += (size - self._mean_bytes) / length
                if len(self._trial_seconds) < _TRIAL_READS:
                    self._trial_seconds.append(seconds)
                    self._mean_seconds = statistics.median(self._trial_seconds)

    def _is_stale(self) -> bool:
        """Whether the drive has been idle for so long that its speed should be measured again."""
        max_idle_seconds = max(1, _STALE_FACTOR * self._mean_seconds)
        return not self._in_flight and time.perf_counter() - self._last_event > max_idle_seconds

    def _advance_clock(self, change_in_flight: int) -> float:
        """Brings the shared clock up to now, changes the number of reads in flight, and returns the clock's time."""
        now = time.perf_counter()
        if self._in_flight:
            self._shared_clock += (now - self._last_event) / self._in_flight
        self._last_event = now
        self._in_flight += change_in_flight
        return self._shared_clock
