"""Progress reporting, and a progress bar for long-running tasks.

Starting a task only appends the task to a list. A background thread polls that list and draws the bar, so a
short task costs microseconds and prints nothing.
"""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field

from stateworth.messages import escape_control_characters

type ProgressCallback = Callable[[float], None]
type ProgressDisplay = Callable[[str, float | None], AbstractContextManager[ProgressCallback]]

DISPLAY_DELAY_SECONDS = 0.7  # The bar appears when a task has run this long.
_REFRESH_INTERVAL_SECONDS = 0.1
_BAR_WIDTH = 24
_MAX_DESCRIPTION_LENGTH = 32
_INDETERMINATE_MARKER = "==="  # Moves along the bar when the total is unknown.
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


@contextmanager
def track_task(description: str, total: float | None = None) -> Iterator[ProgressCallback]:
    """Report the progress of the enclosed task.

    Args:
        description: The label of the bar, such as "Solving".
        total: The total amount of work in any unit, or None if it is unknown.

    Yields:
        A thread-safe function that takes the amount of work completed since its previous call.
    """
    if display is None:
        yield ignore_progress
    else:
        with display(description, total) as report_progress:
            yield report_progress


def hide() -> None:
    """Erase the progress bar, and disable it for the rest of the process."""
    global display
    display = None
    _progress_bar.close()


def ignore_progress(amount: float) -> None:
    """Discard `amount`. This is the callback for progress that is not displayed."""


@dataclass(eq=False)
class _Task:
    description: str
    total: float | None
    completed: float = 0.0
    start_time: float = field(default_factory=time.monotonic)
    last_update_time: float = 0.0


class _ProgressBar:
    """A one-line bar on standard error, drawn in ASCII with no escape sequences."""

    def __init__(self) -> None:
        self._tasks: list[_Task] = []  # From the outermost to the innermost.
        self._lock = threading.RLock()
        self._is_refreshing = False
        self._drawn_length = 0
        self._process_id = os.getpid()

    @contextmanager
    def __call__(self, description: str, total: float | None) -> Iterator[ProgressCallback]:
        is_terminal = os.isatty(_STDOUT_DESCRIPTOR) and os.isatty(_STDERR_DESCRIPTOR)
        is_forked_child = os.getpid() != self._process_id  # Only the parent draws on the shared terminal.
        if not is_terminal or is_forked_child:
            yield ignore_progress
            return
        task = _Task(description, total)

        def report_progress(amount: float) -> None:
            if amount:
                with self._lock:
                    task.completed += amount
                    task.last_update_time = time.monotonic()

        with self._lock:
            self._tasks.append(task)
            if not self._is_refreshing:
                self._is_refreshing = True
                threading.Thread(target=self._refresh_until_idle, daemon=True).start()
        try:
            yield report_progress
        finally:
            with self._lock, suppress(ValueError):  # `close` may have removed the task already.
                self._tasks.remove(task)
                if not self._tasks:
                    self.close()

    def close(self) -> None:
        """Discard all tasks and erase the bar."""
        with self._lock:
            self._tasks.clear()
            self._draw_line("")

    def _refresh_until_idle(self) -> None:
        while True:
            time.sleep(_REFRESH_INTERVAL_SECONDS)
            with self._lock:
                if not self._tasks:
                    self._is_refreshing = False
                    return
                now = time.monotonic()
                is_visible = now - self._tasks[0].start_time > DISPLAY_DELAY_SECONDS
                self._draw_line(_format_bar(self._tasks, now) if is_visible else "")

    def _draw_line(self, line: str) -> None:
        """Overwrite the previous line with `line`, padding it with spaces to erase the remainder."""
        if line or self._drawn_length:
            line = line[: shutil.get_terminal_size().columns - 1]
            with suppress(OSError):
                os.write(_STDERR_DESCRIPTOR, f"\r{line:{self._drawn_length}}\r".encode("ascii", "replace"))
            self._drawn_length = len(line)


def _format_bar(tasks: list[_Task], now: float) -> str:
    """Format the innermost task's description and the progress of the outermost task with a known total."""
    description = escape_control_characters(tasks[-1].description)[:_MAX_DESCRIPTION_LENGTH]
    for task in tasks:
        if task.total and 0 < task.completed < task.total:
            fraction = task.completed / task.total
            expected_end_time = task.start_time + (task.last_update_time - task.start_time) / fraction
            remaining_seconds = max(expected_end_time - now, 0) + 1  # Rounded up, so that it is never 0:00.
            bar = "=" * int(fraction * _BAR_WIDTH)
            remaining_time = _format_duration(remaining_seconds)
            return f"{description} [{bar:{_BAR_WIDTH}}] {fraction:4.0%}  {remaining_time} left"
    elapsed_seconds = now - tasks[0].start_time
    marker_position_count = _BAR_WIDTH - len(_INDETERMINATE_MARKER) + 1
    marker_position = int(elapsed_seconds / _REFRESH_INTERVAL_SECONDS) % marker_position_count
    bar = " " * marker_position + _INDETERMINATE_MARKER
    return f"{description} [{bar:{_BAR_WIDTH}}] {_format_duration(elapsed_seconds)} elapsed"


def _format_duration(total_seconds: float) -> str:
    """Format `total_seconds` as H:MM:SS, or as MM:SS if it is less than an hour."""
    total_minutes, seconds = divmod(int(total_seconds), 60)
    hours, minutes = divmod(total_minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}".removeprefix("0:")


_progress_bar = _ProgressBar()
display: ProgressDisplay | None = _progress_bar  # None disables progress reporting.
