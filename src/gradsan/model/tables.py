"""Limits for the tables that could otherwise grow for as long as a program runs.

A full table is emptied. What is still in use comes back into it within a step or two.
"""

from typing import Any

Table = dict[Any, Any] | set[Any]

MOST_LINES = 20_000
"""Only a program that keeps compiling new code, or that recurses, comes to so many stacks."""
MOST_TENSORS = 100_000


def bound_by_line(table: Table) -> None:
    """For a table with an entry for each line or stack."""
    if len(table) > MOST_LINES:
        table.clear()


def bound_by_tensor(table: Table) -> None:
    """For a table with an entry for each tensor or other object, which may have died since."""
    if len(table) > MOST_TENSORS:
        table.clear()
