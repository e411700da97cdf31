"""One pass over photos as they are stored, and what it says of each whole photo."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ...kernels.rasterize.inputs import Camera, Splats
from ..experiments.frames import Frame
from ..fit.pinhole import Pinhole
from ..photos.thumbnail import Thumbnail
from ..poses.frame import upright_frame
from ..scene.layout import poses_of, subject_points
from ..scene.moving import Move
from ..scene.vertical import top_of
from .inference import infer_scene
from .model import Network
from .pictures import picture_of

READ_SIDES = 3  # a photo's longer side is read at this many of the network's, which serves any but a panorama
_POINTS_ACROSS = 56  # of a picture, of which the more confident half is kept
_INVISIBLE = 1 / 255  # an opacity


@dataclass(frozen=True)
class Guess:
    """On the CPU. The reference is first."""

    splats: Splats
    cameras: tuple[Camera, ...]  # of the whole photos, at their full sizes
    points: tuple[np.ndarray, ...]  # for each photo, [P, 3] float32 on the surfaces that it shows
    background: tuple[float, float, float]

    def upright(self, orientations: Sequence[int]) -> "Guess":
        """In a frame like that of recovered poses."""
        rotations, centres = poses_of(self.cameras)
        tops = np.array([top_of(orientation) for orientation in orientations])
        new = upright_frame(rotations.swapaxes(1, 2), tops, centres, subject_points(self.splats))
        return self._moved(new.rotation.matrix(), float(new.scale), new.translation)

    def aligned(self, known: dict[int, Camera]) -> "Guess":
        """In the frame of two or more photos' true cameras."""
        frame = Frame.between([self.cameras[index] for index in known], list(known.values()))
        return self._moved(frame.rotation, frame.scale, frame.shift)

    def _moved(self, rotation: np.ndarray, scale: float, shift: np.ndarray) -> "Guess":
        move = Move.ending_in(rotation, scale, shift)
        return replace(
            self,
            splats=move.splats(self.splats),
            cameras=tuple(map(move.camera, self.cameras)),
            points=tuple(move.points(points).astype(np.float32) for points in self.points),
        )


def guess_scene(
    network: Network, photos: Sequence[Thumbnail], sizes: Sequence[tuple[int, int]], *, progress: bool = False
) -> Guess:
    """The reference is first. `sizes` are the photos' full widths and heights."""
    pictures = [picture_of(photo, network.sizes.side) for photo in photos]
    inferred = infer_scene(network, [picture.rgb for picture in pictures], progress=progress)
    cameras = [replace(camera, world_to_camera=camera.world_to_camera.cpu()) for camera in inferred.cameras]
    visible = inferred.splats.opacity_logits.sigmoid() >= _INVISIBLE
    return Guess(
        splats=inferred.splats.map(lambda rows: rows[visible].cpu()),
        cameras=tuple(
            picture.photo_camera(camera).resized(*size)
            for picture, camera, size in zip(pictures, cameras, sizes, strict=True)
        ),
        points=tuple(map(_sure_points, cameras, inferred.depth.cpu(), inferred.confidence.cpu())),
        background=inferred.background,
    )


def _sure_points(camera: Camera, depth: torch.Tensor, confidence: torch.Tensor) -> np.ndarray:
    step, pinhole = max(1, camera.width // _POINTS_ACROSS), Pinhole.of(camera)
    points = (pinhole.centre + pinhole.rays() * depth.numpy()[..., None])[::step, ::step]
    sureness = confidence.numpy()[::step, ::step]
    return points[sureness >= np.median(sureness)]
