"""Diagnostics of the command line. They go to standard error, so that standard output holds only the result."""

import sys
from collections.abc import Sequence

MAX_LISTED_NAMES = 30
SKIP_ADVICE = "correct it, or pass --skip-invalid to leave such rows out of the fit"


class InputError(ValueError):
    """A file or an option is invalid. The message states the cause, its location and the remedy."""


def print_to_stderr(message: str) -> None:
    if sys.stderr is not None:  # if it is closed, `print` would write to standard output, among the rows
        print(message, file=sys.stderr)


def format_column_names(names: Sequence[str]) -> str:
    """Join `names` for a message. Control characters are escaped, and a list above MAX_LISTED_NAMES is elided."""
    escaped = [name if name.isprintable() else repr(name) for name in names]
    if len(escaped) > MAX_LISTED_NAMES:
        return f"{', '.join(escaped[: MAX_LISTED_NAMES - 1])}, ..., {escaped[-1]} ({len(escaped):,} in all)"
    return ", ".join(escaped)


def format_exception(error: BaseException) -> str:
    return format_printable_line(str(error)) or type(error).__name__


def format_printable_line(message: str) -> str:
    """A library's message may have several lines, and may quote bytes of a corrupt file."""
    return " ".join("".join(character if character.isprintable() else " " for character in message).split())


def is_library_error(error: BaseException) -> bool:
    """Return whether `error` is a failure, as opposed to an interrupt or an exit.

    A Rust extension's panic derives from BaseException, and its class cannot be imported.
    """
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"
