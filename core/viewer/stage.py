"""Gaussians and cameras in the form that viser draws."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from ...kernels.rasterize.inputs import Camera, Splats
from ...kernels.rasterize.twin import colours, rotation_matrices
from ..scene.colours import to_bytes
from ..scene.layout import Layout, poses_of, upright_turns
from ..scene.moving import Move, drawn_in
from ..scene.remarks import Triple

if TYPE_CHECKING:
    import viser

# viser keeps covariances in float16, flies at 2 units a second and sorts depths into 65,536 bins. So every
# scene is shown at one size, and what is far away is drawn in.
DISTANCE = 8.0  # from the cameras to the subject
_BACKDROP = 5.0  # scene sizes
_BROAD, _MOST_SPLIT = 0.03, 5000  # radians of deviation; Gaussians
_LARGEST_DEVIATION = 250.0  # its square is a float16
_NEAR, _FAR = DISTANCE / 200, 1e6


@dataclass(frozen=True)
class Shot:
    """A camera on the stage, stood upright."""

    position: np.ndarray  # [3]
    wxyz: np.ndarray  # [4], from camera to stage
    look_at: np.ndarray  # [3]: on its axis, at the subject's depth
    up: np.ndarray  # [3], of the orbit
    fov: float  # vertical, in radians
    aspect: float
    turns: int  # the quarter turns, anticlockwise, that stand its photo up


class Stage:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._move = Move(layout.middle, scale=DISTANCE / layout.distance)

    def gaussians(self, splats: Splats, seen_from: Camera) -> dict[str, Any]:
        """The arguments of `add_gaussian_splats`. viser has no harmonics, so one camera's are baked."""
        radius = _BACKDROP * self._layout.size() * self._move.scale
        splats = _with_finer_sky(splats.map(torch.Tensor.cpu), self._layout)
        staged = drawn_in(self._move.splats(splats), np.zeros(3), radius)
        deviations = staged.log_scales.exp().clamp(max=_LARGEST_DEVIATION)
        axes = rotation_matrices(staged.quats_wxyz).nan_to_num() * deviations[:, None]
        return {
            "centers": staged.means.numpy(),
            "covariances": (axes @ axes.mT).numpy(),
            "rgbs": to_bytes(255 * colours(splats, seen_from)),
            "opacities": to_bytes(255 * staged.opacity_logits.sigmoid()[:, None]),
        }

    def shot(self, camera: Camera) -> Shot:
        layout, (rotations, (centre,)) = self._layout, poses_of([camera])
        (turn,) = upright_turns(rotations, layout.up)
        right, down, forward = turn @ rotations[0]
        width, height = abs(turn[:2, :2]) @ (camera.width / camera.fx, camera.height / camera.fy)
        offsets = layout.points - centre
        depths = offsets @ forward
        ahead = depths[np.hypot(offsets @ right / width, offsets @ down / height) < 0.25 * depths]
        depth = float(np.median(ahead)) if len(ahead) else layout.distance
        return Shot(
            position=self._move.points(centre),
            wxyz=Rotation.from_matrix(np.array([right, down, forward]).T).as_quat()[[3, 0, 1, 2]],
            look_at=self._move.points(centre + depth * forward),
            up=layout.up if abs(forward @ layout.up) < 0.95 else -down,  # an orbit has no heading at its pole
            fov=float(2 * np.arctan(height / 2)),
            aspect=float(width / height),
            turns=round(np.arctan2(turn[0, 1], turn[0, 0]) / (np.pi / 2)),
        )

    def prepare(self, server: "viser.ViserServer", first: Shot, background: Triple) -> None:
        """An empty page that opens at `first`."""
        server.gui.configure_theme(dark_mode=True, show_logo=False, show_share_button=False)
        server.scene.set_background_image(to_bytes(255 * torch.tensor([[background]])), format="png")
        server.scene.configure_default_lights(enabled=False, cast_shadow=False)
        camera = server.initial_camera
        camera.position, camera.look_at, camera.up = first.position, first.look_at, first.up
        camera.fov, camera.near, camera.far = first.fov, _NEAR, _FAR


def _with_finer_sky(splats: Splats, layout: Layout) -> Splats:
    """viser drops a Gaussian once its centre is off screen, so a sky of broad ones has black corners.

    Each becomes nine smaller ones.
    """
    away = (splats.means - splats.means.new_tensor(layout.middle)).norm(dim=1)
    is_broad = splats.log_scales.amax(dim=1).exp() > _BROAD * away
    split = is_broad & (away > _BACKDROP * layout.size()) & (splats.opacity_logits > 1)
    split &= split.cumsum(dim=0) <= _MOST_SPLIT
    sky = splats.map(lambda rows: rows[split])
    axes = rotation_matrices(sky.quats_wxyz).nan_to_num() * sky.log_scales.exp()[:, None]
    longest = axes.gather(2, sky.log_scales.topk(2).indices[:, None].expand(-1, 3, -1))
    steps = 0.55 * torch.cartesian_prod(*[torch.tensor([-1.0, 0, 1])] * 2)
    finer = splats.map(lambda rows: torch.cat([rows[split].repeat_interleave(9, dim=0), rows[~split]]))
    finer.means[: 9 * len(sky)] += (steps @ longest.mT).flatten(0, 1)
    finer.log_scales[: 9 * len(sky)] += np.log(0.45)
    return finer
