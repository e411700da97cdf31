"""EXIF as a tree of raw fields, for moving it into and out of TIFF files.

Other formats store EXIF as one block. In a TIFF its fields are mixed with those of the image, and
libraries that rewrite them change their types and break maker notes. Here values stay bytes.
"""

import struct
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

ByteOrder = Literal["<", ">"]

ORIENTATION = 274
_EXIF, _GPS, _INTEROPERABILITY, _MAKER_NOTE = 34665, 34853, 40965, 37500
_SUBDIRECTORIES: dict[int | None, tuple[int, ...]] = {None: (_EXIF, _GPS), _EXIF: (_INTEROPERABILITY,)}

BYTE, SHORT, LONG, RATIONAL, UNDEFINED = 1, 3, 4, 5, 7
_TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 129: 1}
_HEADER_SIZE = 8
_FURTHEST_KEPT_OFFSET = 16384  # keeping a maker note in place costs at most this much padding


@dataclass(frozen=True)
class Field:
    type: int
    value: bytes  # in the byte order of its tree
    offset: int = field(default=0, compare=False)  # where the value was read


Directory = dict[int, "Field | Directory"]


@dataclass(frozen=True)
class Tree:
    byte_order: ByteOrder
    root: Directory

    def integers(self, type: int, *values: int) -> Field:
        """A field of SHORT, LONG or RATIONAL (two integers each) in this tree's byte order."""
        code = "H" if type == SHORT else "I"
        return Field(type, struct.pack(f"{self.byte_order}{len(values)}{code}", *values))

    @property
    def orientation(self) -> int:
        """1 to 8. Cameras that do not know write 0, which counts as 1 like any other stray value."""
        entry = self.root.get(ORIENTATION)
        if not isinstance(entry, Field):
            return 1
        value = int.from_bytes(entry.value, "little" if self.byte_order == "<" else "big")
        return value if 1 <= value <= 8 else 1


def parse(data: bytes | None) -> Tree:
    """The first directory of an EXIF block, TIFF or BigTIFF, with its EXIF and GPS directories.

    Cameras and editors leave many a broken field. Those are left out, and never cost the photo.
    """
    if not data or data[:2] not in (b"II", b"MM"):
        return Tree("<", {})
    order: ByteOrder = "<" if data[:2] == b"II" else ">"
    big = b"+" in data[2:4]
    count_code, word_code = ("Q", "Q") if big else ("H", "I")
    word = struct.calcsize("=" + word_code)
    entry = struct.Struct(f"{order}HH{word_code}{word_code}")
    unspent = 2 * len(data)  # fields that all point at the same bytes must not multiply the file

    def read_directory(start: int, own_tag: int | None) -> Directory:
        nonlocal unspent
        directory: Directory = {}
        with suppress(struct.error, OverflowError):
            (length,) = struct.unpack_from(order + count_code, data, start)
            start += struct.calcsize("=" + count_code)
            for at in range(start, start + min(length, 0xFFFF) * entry.size, entry.size):
                tag, type, count, offset = entry.unpack_from(data, at)
                size = count * _TYPE_SIZES.get(type, 0)
                inline = at + entry.size - word
                if tag in directory:
                    continue
                if tag in _SUBDIRECTORIES.get(own_tag, ()):
                    if type in (LONG, 13):  # 32 bits, even in a BigTIFF
                        (offset,) = struct.unpack_from(order + "I", data, inline)
                    directory[tag] = read_directory(offset, tag) if offset else {}
                    continue
                offset = inline if size <= word else offset
                if 0 < size <= unspent and offset + size <= len(data):
                    directory[tag] = Field(type, data[offset : offset + size], offset)
                    unspent -= size
        return {tag: value for tag, value in directory.items() if value}

    first = int.from_bytes(data[word : 2 * word], "little" if order == "<" else "big")
    return Tree(order, read_directory(first, None))


def serialize(tree: Tree) -> bytes:
    """An EXIF block, which is also the start of a TIFF file.

    Many makers' notes point into themselves by offsets from the start of the block, so the note goes
    back where it was read.
    """
    order = tree.byte_order
    block = bytearray(_HEADER_SIZE)
    exif = tree.root.get(_EXIF)
    note = exif.get(_MAKER_NOTE) if isinstance(exif, dict) else None
    if isinstance(note, Field) and _HEADER_SIZE <= note.offset <= _FURTHEST_KEPT_OFFSET:
        block = bytearray(note.offset) + note.value
    else:
        note = None

    def append(content: bytes) -> int:
        block.extend(bytes(len(block) % 2) + content)
        return len(block) - len(content)

    def append_directory(directory: Directory) -> int:
        table = struct.pack(order + "H", len(directory))
        for tag, entry in sorted(directory.items()):
            if isinstance(entry, dict):
                entry = tree.integers(LONG, append_directory(entry))
            slot = entry.value
            if len(slot) > 4:
                slot = struct.pack(order + "I", entry.offset if entry is note else append(entry.value))
            count = len(entry.value) // _TYPE_SIZES[entry.type]
            table += struct.pack(order + "HHI4s", tag, entry.type, count, slot)
        return append(table + bytes(4))

    root = append_directory(tree.root)
    block[:_HEADER_SIZE] = struct.pack(order + "2sHI", b"II" if order == "<" else b"MM", 42, root)
    return bytes(block)
