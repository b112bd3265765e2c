"""Messages and progress bars. They go to stderr, and are never a reason to fail."""

import os
import re
import sys
from contextlib import suppress
from typing import Any, TextIO

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30


class ForgivingStream:
    """Drops what a closed, full or absent stream does not take."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream: Any = stream

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError, AttributeError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError, AttributeError):
            self._stream.flush()

    def isatty(self) -> bool:
        with suppress(ValueError, AttributeError):
            return self._stream.isatty()
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _PlainLines(ForgivingStream):
    """Turns each drawing of a bar into a line of a log."""

    def write(self, text: str) -> int:
        line = text.replace("\x1b[A", "").strip()
        return super().write(f"{line}\n") if line else 0


def make_stderr_forgiving() -> None:
    """For all that this process prints there, up to Python's own flush at exit."""
    if sys.stderr is None:  # started with it closed: the next file to be opened would receive libraries' warnings
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115 (it stays open)
        os.set_inheritable(sys.stderr.fileno(), True)
    if not isinstance(sys.stderr, ForgivingStream):
        sys.stderr = ForgivingStream(sys.stderr)


def say(message: str) -> None:
    """Control characters, which a user's file may bring along, are spelt out rather than sent to the terminal."""
    message = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", message)
    stream = ForgivingStream(sys.stderr)
    if stream.isatty():
        stream.write("\r\x1b[K")  # clear a progress bar, which comes back with its next step
    stream.write(f"{message}\n")
    stream.flush()


def progress_bar(**options: Any) -> tqdm:
    """A tqdm bar. Without a terminal it prints one plain line now and then."""
    stream = ForgivingStream(sys.stderr)
    if stream.isatty():
        return tqdm(file=stream, dynamic_ncols=True, **options)
    rarely = dict(mininterval=_SECONDS_BETWEEN_LINES, delay=_SECONDS_BETWEEN_LINES, miniters=0, ncols=0)
    return tqdm(file=_PlainLines(sys.stderr), **options | rarely)
