"""What makes a photo a bad reference, whatever its score."""

from collections.abc import Sequence
from enum import StrEnum

from .exposure import Exposure


class Flaw(StrEnum):
    MASKED = "masked"
    BLACK = "black"
    BLOWN_OUT = "blown-out"
    BLANK = "blank"
    UNRELATED = "unrelated"  # DINOv2 finds it unlike the others
    UNMATCHED = "unmatched"  # without DINOv2: it overlaps fewer photos than another candidate does
    GREY = "grey"
    DARK = "dark"
    BRIGHT = "bright"

    @property
    def severity(self) -> int:
        """A night scene is dark throughout, so the wrong exposure weighs less than the wrong subject."""
        if self in (Flaw.DARK, Flaw.BRIGHT):
            return 1
        if self is Flaw.GREY:
            return 2
        return 3 if self in (Flaw.UNRELATED, Flaw.UNMATCHED) else UNUSABLE


UNUSABLE = 4


def find_flaws(exposures: Sequence[Exposure]) -> list[Flaw | None]:
    """Each photo's worst flaw of tone or colour. Grey is one only where a third of the set has colour."""
    usable = [exposure for exposure in exposures if _fatal_flaw(exposure) is None]
    colour_set = 3 * sum(not _is_grey(exposure) for exposure in usable) >= len(usable)
    return [_fatal_flaw(exposure) or _lesser_flaw(exposure, colour_set) for exposure in exposures]


def _fatal_flaw(exposure: Exposure) -> Flaw | None:
    if exposure.coverage < 0.01:
        return Flaw.MASKED
    if exposure.highlights < 20:
        return Flaw.BLACK
    if exposure.shadows > 220:
        return Flaw.BLOWN_OUT
    return Flaw.BLANK if exposure.detail < 6 else None


def _lesser_flaw(exposure: Exposure, colour_set: bool) -> Flaw | None:
    if colour_set and _is_grey(exposure):
        return Flaw.GREY
    if exposure.highlights < 90 or exposure.crushed > 0.4:
        return Flaw.DARK
    return Flaw.BRIGHT if exposure.shadows > 150 or exposure.clipped > 0.4 else None


def _is_grey(exposure: Exposure) -> bool:
    return exposure.chroma < 3
