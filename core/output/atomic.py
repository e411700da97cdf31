"""A file appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import Chroma3dError

STAGING_PREFIX = ".chroma-part-"


@contextmanager
def atomic_file(target: Path, tag: str = "") -> Iterator[Path]:
    """Yield a hidden path beside `target`, ending in `tag`. It becomes `target` if the block ends well."""
    staged = target.with_name(STAGING_PREFIX + os.urandom(8).hex() + tag)
    with naming_the_file(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield staged
            staged.replace(target)
        finally:
            staged.unlink(missing_ok=True)


def write_atomically(target: Path, content: bytes, tag: str = "") -> None:
    with atomic_file(target, tag) as staged:
        staged.write_bytes(content)


@contextmanager
def naming_the_file(target: Path) -> Iterator[None]:
    """The system's error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        at_fault = error.filename if error.filename and STAGING_PREFIX not in str(error.filename) else target
        raise Chroma3dError(f"{at_fault}: {error.strerror or error}") from error


def remove_safetensors_leftovers(folder: Path) -> None:
    """`save_file` stages under a name of its own, which a killed run leaves behind. `folder` must be ours."""
    for leftover in folder.glob(".tmp" + 6 * "[0-9A-Za-z]"):
        leftover.unlink()
