"""NeRF-OSR's layout, which is NeRF++'s: `train/` and `test/`, each with `rgb/`, `intrinsics/` and `pose/`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pycolmap

from ..collection.finding import Entry
from ..errors import InputError
from ..photos.reading import read_header

PARTS = ("train", "test")


def find_osr(root: Path) -> Path | None:
    """The folder that holds the parts. A downloaded scene has them one level down."""
    places = (root, root / "final", root / "final_clean")
    return next((p for p in places if all((p / part / "pose").is_dir() for part in PARTS)), None)


def osr_model(folder: Path, entries: Sequence[Entry]) -> pycolmap.Reconstruction:
    """Without points. Entries are named as `train/rgb/a.jpg`; a pose is camera-to-world, in our axes."""
    model = pycolmap.Reconstruction()
    for number, entry in enumerate(entries, 1):
        part = folder / entry.name.partition("/")[0]
        intrinsics, pose = (_matrix(part / kind, entry.path) for kind in ("intrinsics", "pose"))
        header = read_header(entry.path)
        lens = pycolmap.Camera(
            model="PINHOLE",
            width=header.width,
            height=header.height,
            params=intrinsics[[0, 1, 0, 1], [0, 1, 2, 2]],
            camera_id=number,
        )
        model.add_camera_with_trivial_rig(lens)
        camera_to_world = pycolmap.Rigid3d(pose[:3])
        camera_to_world.rotation.normalize()
        image = pycolmap.Image(name=entry.name, camera_id=number, image_id=number)
        model.add_image_with_trivial_frame(image, camera_to_world.inverse())
    return model


def _matrix(folder: Path, photo: Path) -> np.ndarray:
    """[4, 4], from the photo's text file in `folder`."""
    paths = [folder / f"{name}.txt" for name in (photo.stem, photo.name)]
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        raise InputError(f"{paths[0]}: no such file, and {photo.name} needs it")
    try:
        matrix = np.array(path.read_text(encoding="utf-8-sig").split(), float).reshape(4, 4)
    except ValueError as error:
        raise InputError(f"{path}: must hold the 16 numbers of a 4 x 4 matrix, and nothing else") from error
    if not (np.isfinite(matrix).all() and np.allclose(matrix[3], [0, 0, 0, 1], atol=1e-4)):
        raise InputError(f"{path}: must hold finite numbers, row by row, and end in 0 0 0 1")
    return matrix
