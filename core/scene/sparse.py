"""A scene's cameras as a COLMAP model, for other tools."""

from collections.abc import Mapping

import pycolmap
import torch

from ...kernels.rasterize.inputs import Camera, Splats
from ..colmap.model import encode_model
from .colours import colour_bytes

_MOST_POINTS = 10_000


def pinhole_model(cameras: Mapping[str, Camera]) -> pycolmap.Reconstruction:
    """With no points. Images and their cameras are numbered from 1."""
    model = pycolmap.Reconstruction()
    for number, (name, camera) in enumerate(cameras.items(), 1):
        intrinsics = [camera.fx, camera.fy, camera.cx, camera.cy]
        model.add_camera_with_trivial_rig(
            pycolmap.Camera(
                model="PINHOLE", width=camera.width, height=camera.height, params=intrinsics, camera_id=number
            )
        )
        pose = pycolmap.Rigid3d(camera.world_to_camera[:3].detach().cpu().double().numpy())
        pose.rotation.normalize()
        image = pycolmap.Image(name=name.encode(errors="replace").decode(), camera_id=number, image_id=number)
        model.add_image_with_trivial_frame(image, pose)
    return model


def encode_sparse(cameras: Mapping[str, Camera], splats: Splats) -> dict[str, bytes]:
    """A binary model's files by name. Its points are a sample of the solid Gaussians, without tracks."""
    model = pinhole_model(cameras)
    solid = torch.nonzero(splats.opacity_logits > 0)[:, 0]
    sample = splats.map(lambda rows: rows[solid[:: len(solid) // _MOST_POINTS + 1]])
    for position, colour in zip(sample.means.double().numpy(), colour_bytes(sample), strict=True):
        model.add_point3D(position, pycolmap.Track(), colour)
    return encode_model(model)
