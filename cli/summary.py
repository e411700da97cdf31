"""The few lines that end `harmonize` and `apply`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ..core.wording import count, first_few

if TYPE_CHECKING:
    from ..pipelines import ApplyResult, HarmonizeResult

_MOST_NAMES = 20


def summarize(
    result: "HarmonizeResult | ApplyResult", seconds: float, details: Sequence[str] = ()
) -> Iterator[str]:
    yield f"{count(len(result.written), 'photo')} harmonized in {seconds:.1f} s: {result.out}"
    yield from details
    if renamed := [f"{old} to {new}" for old, new in result.written.items() if old != new]:
        yield f"Renamed: {first_few(renamed, 2)}"
    if result.guessed:
        yield f"Guessed, as no match links them to the reference: {first_few(result.guessed, _MOST_NAMES)}"
    if result.failures:
        yield f"Failed: {count(len(result.failures), 'photo')}"
