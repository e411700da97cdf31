"""Carrying test cameras into the frame of a scene that found its own cameras."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from ...kernels.rasterize.inputs import Camera
from ..scene.moving import Move

_SAME = 1e-4  # in radians, or as a share


@dataclass(frozen=True)
class Frame:
    """A position `x` of the data set is `scale * rotation @ x + shift` in the scene."""

    rotation: np.ndarray  # [3, 3]
    scale: float
    shift: np.ndarray  # [3]
    zoom: float  # the scene's focal lengths over the true ones; its depths err to match
    misfit: float  # the median angle, in degrees, that is left between true cameras and the scene's
    is_same: bool

    @classmethod
    def between(cls, true: Sequence[Camera], found: Sequence[Camera]) -> "Frame":
        """From two or more cameras, known in both. A minority of misplaced ones has no say.

        The rotation comes from their orientations, as centres along a line would leave it open.
        """
        pairs = list(zip(true, found, strict=True))
        turns = Rotation.from_matrix(
            [(b.world_to_camera[:3, :3].T @ a.world_to_camera[:3, :3]).numpy() for a, b in pairs]
        )
        angles = np.array([(turns * turn.inv()).magnitude() for turn in turns])
        to_typical = angles[np.median(angles, axis=1).argmin()]
        rotation = turns[to_typical <= 2 * np.median(to_typical) + _SAME].mean()

        old, new = (np.array([camera.centre().tolist() for camera in cameras]) for cameras in (true, found))
        apart = pdist(old) > 0
        scale = float(np.median(pdist(new)[apart] / pdist(old)[apart])) if apart.any() else 1.0
        shift = np.median(new - scale * rotation.apply(old), axis=0)
        zoom = float(np.median([(b.fx / b.width) / (a.fx / a.width) for a, b in pairs]))
        misfit = float(np.degrees(np.median((turns * rotation.inv()).magnitude())))
        change = max(rotation.magnitude(), abs(zoom - 1), abs(new - old).max() / (abs(old).max() or 1))
        return cls(rotation.as_matrix(), scale, shift, zoom, misfit, is_same=bool(change < _SAME))

    def carry(self, camera: Camera) -> Camera:
        if self.is_same:
            return camera
        moved = Move.ending_in(self.rotation, self.scale, self.shift).camera(camera)
        return replace(moved, fx=self.zoom * camera.fx, fy=self.zoom * camera.fy)
