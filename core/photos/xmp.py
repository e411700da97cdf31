"""XMP on its way to a new file. JPEG alone splits a long one into a standard and an extended packet."""

import hashlib
import re
from dataclasses import replace

from .photo import Metadata

_POINTER = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b'<rdf:Description rdf:about="" xmlns:xmpNote="http://ns.adobe.com/xmp/note/"'
    b' xmpNote:HasExtendedXMP="%b"/></rdf:RDF></x:xmpmeta>'
)
_ANNOUNCED_VIDEO = re.compile(rb"""(Camera:(?:MotionPhoto|MicroVideo)(?:\s*=\s*["']|>))1\b""")


def without_video(metadata: Metadata) -> Metadata:
    """A motion photo's video follows its pixels and is not written, so its flag is turned off."""
    return replace(metadata, xmp=metadata.xmp and _ANNOUNCED_VIDEO.sub(rb"\g<1>0", metadata.xmp))


def as_one_packet(metadata: Metadata) -> bytes | None:
    """The standard packet, with the descriptions of the extended one added at its end."""
    extra = re.search(rb"<rdf:RDF[^>]*>(.*)</rdf:RDF>", metadata.extended_xmp or b"", re.DOTALL)
    if metadata.xmp is None or extra is None:
        return metadata.xmp
    return metadata.xmp.replace(b"</rdf:RDF>", extra[1] + b"</rdf:RDF>", 1)


def as_two_packets(metadata: Metadata, room: int) -> tuple[bytes | None, bytes | None]:
    """A standard packet of at most `room` bytes, and the extended packet that it points to."""
    if metadata.xmp is None or len(metadata.xmp) <= room:
        return metadata.xmp, metadata.extended_xmp
    return _POINTER % _digest(metadata.xmp), metadata.xmp


def extension_id(standard: bytes, extended: bytes) -> bytes:
    """The 32 characters by which the standard packet names the extended one."""
    named = re.search(rb"HasExtendedXMP\W+(\w{32})", standard)
    return named[1] if named else _digest(extended)


def _digest(packet: bytes) -> bytes:
    return hashlib.md5(packet, usedforsecurity=False).hexdigest().upper().encode()
