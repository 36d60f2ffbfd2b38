r"""Checks the quotes in a block of delimited text before Arrow parses it.

Arrow accepts malformed quotes: it drops those of `"Joe" Diner`, and reads the lines after an unclosed quote as one
cell. So Arrow receives only RFC 4180 quoting. A cell that starts with a quote is the first of these that fits:

- `"a ""b"" c"`: quoted as in RFC 4180. Spaces outside the quotes are padding.
- `"a \"b\" c"`: quoted, with a backslash before each inner quote. Every other backslash is text.
- `"Joe" Diner`: not quoted, so its quotes are text.
- Unclosed, which the caller reports.

Rewriting never adds or removes a line, so line numbers stay valid.
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Quoting = Literal["auto", "double", "backslash", "none"]

SPACE, QUOTE, BACKSLASH = b' "\\'
DOUBLED_BODY = r'(?:[^"]++|"")*+'
ESCAPED_BODY = r'(?:[^"\\]++|\\[\s\S])*+'
REDUNDANT_SPACES = rb"(?<![^ \r\n]) +| ++(?![^\r\n])"  # at either end of a line, or after the first of a run


class Dialect(NamedTuple):
    delimiter: str
    is_padded: bool  # a run of spaces is one delimiter
    quoting: Quoting

    @property
    def delimiter_pattern(self) -> str:
        """The delimiter, escaped for both `re` and RE2."""
        return rf"\x{ord(self.delimiter):02x}"


class NormalizedText(NamedTuple):
    text: bytes  # whole records
    remainder: bytes  # the input from the first record that may continue in the next block
    unclosed_quote_offset: int | None  # in the input. `text` keeps such a quote as part of an unquoted cell


def normalize_text(text: bytes, dialect: Dialect, *, is_final: bool) -> NormalizedText:
    """Rewrite whole lines of UTF-8 `text` as RFC 4180. With `is_final`, no cell continues past its end."""
    normalized = _normalize_uniform_text(text, dialect, is_final) or _rewrite_quoted_cells(text, dialect, is_final)
    return normalized._replace(text=_remove_padding(normalized.text, dialect)) if dialect.is_padded else normalized


def find_line_start(text: bytes, start: int, end: int) -> int:
    """The offset after the last line end in `text[start:end]`, or 0 if it has none."""
    line_feed = text.rfind(b"\n", start, end)
    return max(line_feed, text.rfind(b"\r", max(start, line_feed), end)) + 1


def _normalize_uniform_text(text: bytes, dialect: Dialect, is_final: bool) -> NormalizedText | None:
    """The vectorized path, for text in which all quotes follow one convention. Return None for any other text."""
    unchanged = NormalizedText(text=text, remainder=b"", unclosed_quote_offset=None)
    if dialect.quoting == "none" or b'"' not in text:
        return unchanged
    codes = np.frombuffer(text, np.uint8)
    quotes = np.flatnonzero(codes == QUOTE)
    may_be_doubled = dialect.quoting != "backslash" or b'\\"' not in text
    if may_be_doubled and (end := _find_rfc_4180_end(text, quotes, dialect, is_final)) is not None:
        # Without a whole record, nothing shows which convention the text follows.
        return NormalizedText(text=text[:end], remainder=text[end:], unclosed_quote_offset=None) if end else None

    is_escaped = (codes[quotes - 1] == BACKSLASH) & (quotes > 0)
    delimiting_quotes = quotes[~is_escaped]
    escapes = quotes[is_escaped] - 1
    are_inside_cells = (np.searchsorted(delimiting_quotes, escapes) % 2 == 1).all()
    may_be_escaped = dialect.quoting != "double" and escapes.size and are_inside_cells
    if may_be_escaped and (end := _find_rfc_4180_end(text, delimiting_quotes, dialect, is_final)):
        doubled = codes.copy()
        doubled[escapes] = QUOTE
        return NormalizedText(text=doubled[:end].tobytes(), remainder=text[end:], unclosed_quote_offset=None)

    quoted_cell_start = rf'(?:\A|[{dialect.delimiter_pattern}\r\n]) *"'
    return (
        None if pc.match_substring_regex(pa.scalar(text, pa.large_binary()), quoted_cell_start).as_py() else unchanged
    )


def _find_rfc_4180_end(text: bytes, quotes: np.ndarray, dialect: Dialect, is_final: bool) -> int | None:
    """The offset after the last whole record, or None if the quotes at the offsets `quotes` violate RFC 4180.

    In valid text, quotes alternate between opening and closing, if a doubled quote counts as a closing and an opening
    one. Each opening quote follows a separator or a quote, and each closing quote precedes one.
    """
    end = len(text)
    while len(quotes) % 2:
        if is_final:
            return None
        end = find_line_start(text, 0, int(quotes[-1]))
        quotes = quotes[: np.searchsorted(quotes, end)]
    boundaries = b'"\r\n' + dialect.delimiter.encode()
    # At either end of the text, clipping selects the quote itself, which is a boundary.
    codes = np.frombuffer(text, np.uint8)
    neighbors = codes.take(quotes[::2] - 1, mode="clip").tobytes() + codes.take(quotes[1::2] + 1, mode="clip").tobytes()
    return None if neighbors.translate(None, delete=boundaries) else end


def _rewrite_quoted_cells(text: bytes, dialect: Dialect, is_final: bool) -> NormalizedText:
    pieces: list[bytes] = []
    offset = 0
    unclosed_quote_offset = None
    for record_start, match in _iterate_irregular_cells(text, dialect, is_final):
        form = match.lastgroup or ""
        if form.startswith("incomplete"):
            complete = _rewrite_quoted_cells(text[:record_start], dialect, is_final=True)
            return complete._replace(remainder=text[record_start:])
        if form == "doubled":
            body = match[form]
        elif form == "escaped":
            body = match[form].replace(b'\\"', b'""')
        else:
            body = match[0].replace(b'"', b'""')
        if form == "unclosed" and unclosed_quote_offset is None:
            unclosed_quote_offset = match.start()
        pieces += text[offset : match.start()], b'"', body, b'"'
        offset = match.end()
    pieces.append(text[offset:])
    return NormalizedText(text=b"".join(pieces), remainder=b"", unclosed_quote_offset=unclosed_quote_offset)


def _iterate_irregular_cells(text: bytes, dialect: Dialect, is_final: bool) -> Iterator[tuple[int, re.Match[bytes]]]:
    """Yield each cell that starts with a quote and may need rewriting, with the offset of its record.

    One match skips all the text between two such cells, so Python does no work for a cell that follows RFC 4180.
    """
    separators = rf"{dialect.delimiter_pattern}\r\n"
    body = r'(?:[^"\\]++|"")*+' if dialect.quoting == "backslash" else DOUBLED_BODY
    regular_cell = rf'(?<![^{separators}])"{body}"(?![^{separators}])'
    inner_quote = rf'(?<=[^{separators} ])"'
    skip_pattern = re.compile(rf'(?:[^"\r\n]++|{regular_cell}|{inner_quote}|([\r\n]))*+'.encode())
    cell_pattern = _compile_cell_pattern(dialect, is_final)
    offset = record_start = 0
    while (skipped := skip_pattern.match(text, offset)) and (quote := skipped.end()) < len(text):
        record_start = max(record_start, skipped.end(1))
        cell_start = quote
        while dialect.delimiter != " " and cell_start > offset and text[cell_start - 1] == SPACE:
            cell_start -= 1
        if match := cell_pattern.match(text, cell_start):
            yield record_start, match
        offset = match.end() if match else quote + 1


def _compile_cell_pattern(dialect: Dialect, is_final: bool) -> re.Pattern[bytes]:
    """A pattern for a cell that starts with a quote. The name of the group that matches is the cell's form."""
    separators = rf"{dialect.delimiter_pattern}\r\n"
    padding = "" if dialect.delimiter == " " else " *+"
    bodies = [("doubled", DOUBLED_BODY), ("escaped", ESCAPED_BODY)]
    forms = []
    for name, body in {"auto": bodies, "double": bodies[:1], "backslash": bodies[::-1]}[dialect.quoting]:
        forms.append(rf'(?P<{name}>{body})"{padding}(?![^{separators}])')
        if not is_final:
            forms.append(rf"(?P<incomplete_{name}>{body})\Z")
    forms.append(rf'(?P<literal>(?:[^"\r\n]++|"")*+"[^{separators}]*)')
    forms.append(rf"(?P<unclosed>[^{separators}]*)")
    return re.compile(rf'(?<![^{separators}]){padding}"(?:{"|".join(forms)})'.encode())


def _remove_padding(text: bytes, dialect: Dialect) -> bytes:
    if dialect.quoting == "none" or b'"' not in text:
        return re.sub(REDUNDANT_SPACES, b"", text)
    quoted_cell = rf'(?<![^ \r\n])"{DOUBLED_BODY}"'.encode()
    return re.sub(b"(%b)|%b" % (quoted_cell, REDUNDANT_SPACES), rb"\1", text)
