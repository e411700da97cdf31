"""Reading a sparse model, and writing it again for photos that were renamed or left out."""

import re
import signal
import tempfile
from collections.abc import Mapping, Set
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import pycolmap

from ..collection.walking import portable_name
from ..errors import Chroma3dError, InputError
from ..output.atomic import naming_the_file
from .binary import check_whole
from .text import respell
from .workspace import MODEL_FILES

_NEEDED = ("cameras", "images", "points3D")

# Importing pycolmap takes SIGTERM from Python, to print a stack trace and die without cleaning up.
with suppress(ValueError, TypeError):  # off the main thread, or the handler never was Python's
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))


def read_model(folder: Path) -> pycolmap.Reconstruction:
    """Binary files win over text, as in COLMAP."""
    missing = {
        form: [f"{part}.{form}" for part in _NEEDED if not (folder / f"{part}.{form}").is_file()]
        for form in ("bin", "txt")
    }
    if all(missing.values()):
        fewest = min(missing.values(), key=len)
        raise InputError(f"{folder}: the COLMAP model lacks {' and '.join(fewest)}")
    try:
        return _read_text(folder) if missing["bin"] else _read_binary(folder)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{folder}: the COLMAP model holds a name that is not UTF-8: {error.object!r}"
        ) from error
    except (ValueError, IndexError, RuntimeError, MemoryError) as error:
        cause = re.sub(r"^\[\S+\] ", "", " ".join(str(error).split()))  # without COLMAP's source line
        raise InputError(f"{folder}: the COLMAP model is damaged ({cause})") from error


def _read_binary(folder: Path) -> pycolmap.Reconstruction:
    for path in folder.iterdir():
        if path.name in MODEL_FILES and path.suffix == ".bin":
            check_whole(path)
    model = pycolmap.Reconstruction(folder)
    for image in model.images.values():
        image.name = image.name  # decodes it, now rather than at some later use
    return model


def _read_text(folder: Path) -> pycolmap.Reconstruction:
    with tempfile.TemporaryDirectory() as scratch:
        for path in folder.iterdir():
            if path.name in MODEL_FILES and path.suffix == ".txt":
                content = respell(path).encode(errors="surrogateescape")
                with naming_the_file(Path(scratch).parent):
                    Path(scratch, path.name).write_bytes(content)
        model = pycolmap.Reconstruction(scratch)
    for image in model.images.values():
        image.name = unquote(image.name, errors="strict")
    return model


def edit_model(folder: Path, renamed: Mapping[str, str], dropped: Set[str]) -> dict[str, bytes]:
    """New content for the model's files, by file name; empty if nothing changes. Keys are portable names."""
    model = read_model(folder)
    names = {image_id: portable_name(image.name) for image_id, image in model.images.items()}
    if not any(name in renamed or name in dropped for name in names.values()):
        return {}
    for image_id, name in names.items():
        if name in renamed:
            model.images[image_id].name = renamed[name]
    if gone := {image_id for image_id, name in names.items() if name in dropped}:
        model = _without_images(model, gone)
    files = [path.name for path in folder.iterdir() if path.name in MODEL_FILES]
    encoded = encode_model(model) if "images.bin" in files else {}
    encoded |= encode_model(model, as_text=True) if "images.txt" in files else {}
    return {file: encoded[file] for file in files if file in encoded}


def encode_model(model: pycolmap.Reconstruction, *, as_text: bool = False) -> dict[str, bytes]:
    """A model's files by name. COLMAP writes only to a folder, and says nothing when that disk is full."""
    with tempfile.TemporaryDirectory() as scratch:
        (model.write_text if as_text else model.write_binary)(scratch)
        try:
            whole = _counts(read_model(Path(scratch))) == _counts(model)
        except Chroma3dError:
            whole = False
        files = {path.name: path.read_bytes() for path in sorted(Path(scratch).iterdir())}
        if not whole or (as_text and not all(content.endswith(b"\n") for content in files.values())):
            raise Chroma3dError(
                f"{Path(scratch).parent}: could not write a COLMAP model here; is the disk full?"
            )
        return files


def _counts(model: pycolmap.Reconstruction) -> tuple[int, ...]:
    return model.num_cameras(), model.num_rigs(), model.num_reg_images(), model.num_points3D()


def _without_images(model: pycolmap.Reconstruction, gone: Set[int]) -> pycolmap.Reconstruction:
    """COLMAP removes whole frames only, which would take the rig's other photos along. So build anew."""
    for image_id in gone:
        image = model.images[image_id]
        for index in image.get_observation_point2D_idxs():
            if model.exists_point3D(image.points2D[index].point3D_id):  # it may have gone with its track
                model.delete_observation(image_id, index)
    kept = pycolmap.Reconstruction()
    for camera in model.cameras.values():
        kept.add_camera(camera)
    for rig in model.rigs.values():
        kept.add_rig(rig)
    for frame_id, old in model.frames.items():
        leaving = [data for data in old.image_ids if data.id in gone]
        if len(leaving) < len(old.image_ids):
            frame = pycolmap.Frame(frame_id=frame_id, rig_id=old.rig_id, rig_from_world=old.rig_from_world)
            for data in old.data_ids:
                if data not in leaving:
                    frame.add_data_id(data)
            kept.add_frame(frame)
    for image_id, image in model.images.items():
        if image_id not in gone:
            image.reset_camera_ptr()
            image.reset_frame_ptr()
            kept.add_image(image)
    for point_id, point in model.points3D.items():
        kept.add_point3D_with_id(point_id, point)
    return kept
