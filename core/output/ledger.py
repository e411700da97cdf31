"""The list of files that a job wrote, which is how its results are told from other people's files.

JSON lines: a head with the version and the job, then one line per file, added just before the file appears.
"""

import json
import os
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..errors import InputError
from .atomic import write_atomically

_FORMAT, _VERSION = "chroma3d-output", 1


@dataclass(frozen=True)
class Stamp:
    size: int
    mtime_ns: int
    crc32: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns, _crc32(path))

    def matches(self, path: Path) -> bool:
        """Whether `path` is still the stamped file. Copying a folder changes times, but not content."""
        if path.is_symlink():
            return False
        status = path.stat()
        return status.st_size == self.size and (
            status.st_mtime_ns == self.mtime_ns or _crc32(path) == self.crc32
        )


@dataclass(frozen=True)
class Ledger:
    job: str | None = None
    stamps: dict[str, Stamp] = field(default_factory=dict)


def ledger_file(records: Path, tag: str) -> Path:
    """Each shard of a job has a ledger of its own."""
    return records / f"written{tag}.jsonl"


def ledger_files(records: Path) -> list[Path]:
    return sorted([*records.glob("written.jsonl"), *records.glob("written.[0-9]*-of-[0-9]*.jsonl")])


def read_ledger(path: Path) -> Ledger:
    if not path.exists():
        return Ledger()
    try:
        head, *rows = map(json.loads, path.read_bytes().split(b"\n")[:-1])  # a crash may cut the last line
        if head["format"] != _FORMAT:
            raise ValueError(head["format"])
        if head["version"] > _VERSION:
            raise InputError(f"{path}: written by a newer chroma3d; upgrade, or choose another --out")
        stamps = {row["file"]: Stamp(row["size"], row["mtime_ns"], row["crc32"]) for row in rows}
        return Ledger(head["job"], stamps)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path}: damaged, so old results cannot be told apart; choose another --out"
        ) from error


def write_ledger(path: Path, ledger: Ledger, tag: str = "") -> None:
    head = json.dumps({"format": _FORMAT, "version": _VERSION, "job": ledger.job}).encode() + b"\n"
    rows = b"".join(_row(file, stamp) for file, stamp in ledger.stamps.items())
    write_atomically(path, head + rows, tag)


def append_to_ledger(path: Path, file: str, stamp: Stamp) -> None:
    whole = path.stat().st_size
    try:
        with path.open("ab") as stream:
            stream.write(_row(file, stamp))
    except OSError:
        os.truncate(path, whole)  # a full disk cut the line, and another thread's would be joined to it
        raise


def _row(file: str, stamp: Stamp) -> bytes:
    return json.dumps({"file": file, **asdict(stamp)}).encode() + b"\n"


def _crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
    return crc
