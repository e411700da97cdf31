"""Recognising a photo in a copy of another size or format."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from .walking import is_photo_name, portable_name


def pair_names(copies: Iterable[str], originals: Iterable[str]) -> dict[str, str]:
    """Each copy's original: the one of the same name, else the only one that differs just in suffix or case.

    Resizing tools turn `a.JPG` into `a.png` or `a.JPG.png`. Where two files could be meant, none is.
    """
    unclaimed = {portable_name(name): name for name in originals}
    pairs, rest = {}, []
    for copy in copies:
        if portable_name(copy) in unclaimed:
            pairs[copy] = unclaimed.pop(portable_name(copy))
        else:
            rest.append(copy)
    by_stem = defaultdict(list)
    for original in unclaimed.values():
        for stem in _stems(original):
            by_stem[stem].append(original)
    closest = {copy: next((by_stem[stem] for stem in _stems(copy) if stem in by_stem), []) for copy in rest}
    plain = {copy: found[0] for copy, found in closest.items() if len(found) == 1}
    claims = Counter(plain.values())
    return pairs | {copy: original for copy, original in plain.items() if claims[original] == 1}


def _stems(name: str) -> Iterator[str]:
    """`a.heic.jpg`, `a.heic`, `a`."""
    stem = portable_name(name).casefold()
    yield stem
    while is_photo_name(stem):
        stem = stem.removesuffix(PurePosixPath(stem).suffix)
        yield stem


def same_shape(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """Whether one (width, height) is the other resized, give or take 1% and a pixel of rounding."""
    (small_width, small_height), (width, height) = sorted([first, second])
    slack = 0.01 * small_width * height + max(width, height)
    return abs(small_width * height - small_height * width) <= slack
