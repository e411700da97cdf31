"""Recovered poses on disk, under a name that only the same photos and settings give."""

import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pycolmap
import safetensors
import safetensors.numpy

from ..collection.finding import Entry, Failure
from ..colmap.model import encode_model, read_model
from ..errors import InputError
from ..output.atomic import write_atomically
from ..workers import Workers
from .model import Poses

VERSION = 2  # of the file and of the method: raising it has all poses recovered anew
_PARTS = ("cameras.bin", "rigs.bin", "frames.bin", "images.bin", "points3D.bin")


def cache_file(folder: Path, entries: Sequence[Entry], settings: Sequence[int], workers: Workers) -> Path:
    photos = workers.map(lambda entry: (entry.name, _digest(entry.path), _digest(entry.mask)), entries)
    key = hashlib.sha256(json.dumps([VERSION, list(settings), list(photos)]).encode())
    return folder / f"poses-{key.hexdigest()[:24]}.safetensors"


def write_poses(file: Path, poses: Poses, entries: Sequence[Entry]) -> None:
    """Reasons are kept without their photo's path, so the photos may move."""
    files = encode_model(poses.model)
    parts = {part: np.frombuffer(files[part], np.uint8) for part in _PARTS}
    paths = {entry.name: entry.path for entry in entries}
    reasons = {out.name: out.message.removeprefix(f"{paths[out.name]}: ") for out in poses.left_out}
    about = {"left_out": json.dumps(reasons), "checksum": _checksum(parts)}
    write_atomically(file, safetensors.numpy.save(parts, about))


def read_poses(file: Path, entries: Sequence[Entry]) -> Poses | None:
    """None if the file is absent or damaged."""
    paths = {entry.name: entry.path for entry in entries}
    try:
        with safetensors.safe_open(file, "np") as stored, tempfile.TemporaryDirectory() as scratch:
            about = stored.metadata() or {}
            parts = {part: stored.get_tensor(part) for part in _PARTS}
            if about["checksum"] != _checksum(parts):
                return None
            for part, content in parts.items():
                content.tofile(Path(scratch, part))
            model: pycolmap.Reconstruction = read_model(Path(scratch))
        reasons = json.loads(about["left_out"]).items()
        left_out = tuple(Failure(name, f"{paths[name]}: {reason}") for name, reason in reasons)
        return Poses(model, left_out)
    except (OSError, safetensors.SafetensorError, InputError, KeyError, ValueError):
        return None


def _checksum(parts: Mapping[str, np.ndarray]) -> str:
    return hashlib.sha256(b"".join(parts[part].tobytes() for part in _PARTS)).hexdigest()


def _digest(path: Path | None) -> str | None:
    if path is None:
        return None
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # reading it as a photo will say why
        return "unreadable"
