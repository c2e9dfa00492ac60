"""Conversion of exceptions and signals to a one-line message and an exit code."""

import atexit
import os
import signal
import sys
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from threading import Thread
from types import FrameType
from typing import NoReturn

from stateworth import progress
from stateworth.cli import EXIT_INTERRUPTED
from stateworth.errors import InputError
from stateworth.messages import escape_control_characters
lazy from stateworth.cli.translation import translate_keywords

EXIT_SUCCESS = 0
EXIT_SYSTEM_ERROR = 1
EXIT_INVALID_INPUT = 2
EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE, as shells report it.

_TERMINATION_SIGNALS = [member for member in signal.Signals if member.name in ("SIGTERM", "SIGHUP")]
_POLL_INTERVAL_SECONDS = 0.1
_OUTPUT_FILE_DESCRIPTORS = (1, 2)  # Standard output and standard error.


def run_with_error_handling(function: Callable[[], None]) -> int:
    """Call `function`, print a message for any expected exception, and return the exit code.

    On Ctrl-C, SIGTERM or SIGHUP, exit the process without returning.
    """
    previous_handlers = {
        signal_number: signal.signal(signal_number, _raise_interrupt)
        for signal_number in _TERMINATION_SIGNALS
        if signal.getsignal(signal_number) != signal.SIG_IGN  # nohup ignores SIGHUP.
    }
    try:
        function()
    except KeyboardInterrupt:
        _print_error("Interrupted.")
        _exit_without_joining_threads(EXIT_INTERRUPTED)
    except InputError as error:
        _print_error(f"Error: {translate_keywords(str(error))}")
        return EXIT_INVALID_INPUT
    except MemoryError:
        _print_error("Error: out of memory. Reduce the size of the job, or use fewer --workers.")
        return EXIT_SYSTEM_ERROR
    except BrokenPipeError:
        _discard_output()
        return EXIT_BROKEN_PIPE
    except OSError as error:
        _print_error(f"Error: {error}")
        _discard_output()
        return EXIT_SYSTEM_ERROR
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    return EXIT_SUCCESS


def _raise_interrupt(signal_number: int, frame: FrameType | None) -> NoReturn:
    """Raise `KeyboardInterrupt`, so that temporary files are removed as they are on Ctrl-C."""
    # A closing terminal and its shell both send SIGHUP. The second signal must not interrupt the cleanup.
    signal.signal(signal_number, signal.SIG_IGN)
    raise KeyboardInterrupt


def run_interruptibly[T](description: str, function: Callable[[], T]) -> T:
    """Call `function` in a daemon thread, with a progress bar labeled `description`, and return its result.

    Python cannot handle a signal during a call into native code. Here the main thread only waits, so it
    responds to Ctrl-C at any time.
    """
    future: Future[T] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    with progress.track_task(description):
        Thread(target=resolve_future, daemon=True).start()
        while not future.done():
            # Without a timeout, a signal that is delivered to another thread would not wake this one.
            wait([future], timeout=_POLL_INTERVAL_SECONDS)
    return future.result()


def _exit_without_joining_threads(exit_code: int) -> NoReturn:
    # The exit handlers remove temporary directories. `sys.exit` would run them only after joining the threads
    # of every ThreadPoolExecutor, and no public function runs them alone.
    atexit._run_exitfuncs()
    os._exit(exit_code)


def _print_error(message: str) -> None:
    with suppress(OSError):  # The terminal may have been closed.
        progress.hide()
        print(escape_control_characters(message), file=sys.stderr, flush=True)


def _discard_output() -> None:
    """Redirect both output streams to the null device, so that flushing them at exit does not fail again."""
    for file_descriptor in _OUTPUT_FILE_DESCRIPTORS:
        os.dup2(os.open(os.devnull, os.O_WRONLY), file_descriptor)
