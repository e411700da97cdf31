"""What a PLY's comments tell about its scene, so that the file is of use without the scene's folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ...kernels.rasterize.inputs import Camera
from ..errors import InputError

Triple = tuple[float, float, float]
ZERO: Triple = (0.0, 0.0, 0.0)
_SIZES = {"shift": 3, "up": 3, "background": 3, "view": 18}
_Z_UP = "Vertical Axis: z"


@dataclass(frozen=True)
class Remarks:
    shift: Triple = ZERO  # a position in the scene = that in the user's frame - shift
    up: np.ndarray | None = None  # [3]
    background: Triple = ZERO
    view: Camera | None = None  # the reference's
    z_up: bool = False  # as nerfstudio says of every scene, so cameras know better. Never written

    def comments(self) -> list[str]:
        numbers = {
            "shift": self.shift,
            "up": self.up,
            "background": self.background,
            "view": _flat(self.view),
        }
        return [
            f"chroma3d {key} {' '.join(repr(float(value)) for value in values)}"
            for key, values in numbers.items()
            if values is not None and any(values)
        ]

    @classmethod
    def parse(cls, comments: Sequence[str], path: Path) -> "Remarks":
        """Comments that it does not know are passed over. `path` is for messages."""
        found = {}
        for comment in comments:
            match comment.split():
                case ["chroma3d", key, *words] if key in _SIZES:
                    try:
                        found[key] = np.asarray_chkfinite(words, float).reshape(_SIZES[key])
                    except ValueError as error:
                        needs = f"the comment `{comment}` needs {_SIZES[key]} numbers"
                        raise InputError(f"{path}: damaged ({needs})") from error
        up, view = found.get("up"), found.get("view")
        if (up is not None and not up.any()) or (view is not None and not _is_a_camera(view)):
            raise InputError(f"{path}: damaged (its comments give an impossible up or view)")
        shift, background = (tuple(found.get(key, np.zeros(3)).tolist()) for key in ("shift", "background"))
        return cls(shift, up, background, None if view is None else _camera(view), _Z_UP in comments)


def _flat(view: Camera | None) -> list[float] | None:
    if view is None:
        return None
    return [
        view.width,
        view.height,
        view.fx,
        view.fy,
        view.cx,
        view.cy,
        *view.world_to_camera[:3].flatten().tolist(),
    ]


def _is_a_camera(numbers: np.ndarray) -> bool:
    rotation = numbers[6:].reshape(3, 4)[:, :3]
    is_rotation = np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01) and np.linalg.det(rotation) > 0
    return bool(is_rotation and numbers[:2].min() >= 1 and numbers[2:4].min() > 0)


def _camera(numbers: np.ndarray) -> Camera:
    width, height, fx, fy, cx, cy, *pose = numbers.tolist()
    return Camera(torch.tensor([*pose, 0, 0, 0, 1]).reshape(4, 4), fx, fy, cx, cy, int(width), int(height))
