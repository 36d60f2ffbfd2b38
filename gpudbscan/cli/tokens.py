"""Classifies the text of one cell, for the inference of headers and columns. Nothing here converts a value."""

import re

# Anything a person would call a number, even in a form that is rejected: such a column must not pass for text.
NUMBER_LIKE = re.compile(
    r"[-+−(]?[$€£]?[-−]?(?=[.,]?\d)(\d{1,3}([.,'’\s]\d{3})+|\d*)([.,]\d*)?(e[-+]?\d+)?\s?[-%)°€]?"
    r"|[-+]?(nan|inf|infinity)",
    re.IGNORECASE,
)
MISSING_MARKER = re.compile(r"(?i:nan?|#?n/a|<na>|null|none|nil|missing|\\N|[-?.–—]+)")  # also valid in RE2


def is_number_like(cell: str) -> bool:
    return NUMBER_LIKE.fullmatch(cell.strip()) is not None


def is_missing_marker(cell: str) -> bool:
    """Whether `cell` is a common spelling of a missing value, such as NA."""
    return MISSING_MARKER.fullmatch(cell.strip()) is not None
