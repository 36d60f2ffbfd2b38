"""The package's exceptions. Their data is in attributes, which survive pickling, so no code parses a message."""

from functools import partial
from typing import Any, Self


class MemoryLimitError(MemoryError):
    """An estimate of working memory exceeds the budget. It is raised before that memory is allocated.

    Attributes
    ----------
    required_bytes : int
        The least `max_memory` with which the refused operation runs.
    consumer : str
        What needs the memory, such as "the tree index".
    """

    def __init__(self, message: str, *, required_bytes: int, consumer: str) -> None:
        super().__init__(message)
        self.required_bytes = required_bytes
        self.consumer = consumer

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), required_bytes=self.required_bytes, consumer=self.consumer), self.args, vars(self)


class InvalidValueError(ValueError):
    """One value of an input array is invalid. The message is "`problem` at row `row`, column `column`; `advice`".

    Attributes
    ----------
    problem, advice : str
        What is wrong, such as "X has NaN", and what to do about it.
    row : int
        Counted from 0.
    column : int or None
        None where the input has one value per row.
    """

    def __init__(self, problem: str, *, row: int, column: int | None = None, advice: str) -> None:
        self.problem = problem
        self.row = int(row)
        self.column = None if column is None else int(column)
        self.advice = advice
        location = f"row {self.row}" if column is None else f"row {self.row}, column {self.column}"
        super().__init__(f"{problem} at {location}; {advice}")

    def with_row_offset(self, row_offset: int) -> Self:
        """Return this error for an input in which the checked rows start at `row_offset`."""
        return type(self)(self.problem, row=self.row + row_offset, column=self.column, advice=self.advice)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), row=self.row, column=self.column, advice=self.advice), (self.problem,), vars(self)


class GpuError(RuntimeError):
    """A GPU cannot be used. The message gives the cause and the remedy."""


class NoGpuError(GpuError):
    """This machine has no GPU."""
