"""Counts and lists for one-line messages."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    """`1 photo`, `1,200 photos`."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def first_few(names: Sequence[str], limit: int = 3) -> str:
    """`a, b, c and 9 more`."""
    rest = len(names) - limit
    return ", ".join(names[:limit]) + (f" and {rest:,} more" if rest > 0 else "")
