"""Geometry from COLMAP poses and our own Gaussian fit, worked out once for each scene and then cached."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

import cv2
import numpy as np
import safetensors.torch
import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open

from ...kernels.rasterize.inputs import SH_DC, Camera, Splats
from ...kernels.rasterize.render import rasterize
from ..collection.finding import Collection, Entry
from ..colmap.workspace import find_workspace
from ..errors import InputError
from ..fit.fitting import Fit, Fitted
from ..fit.settings import FitSettings
from ..output.atomic import write_atomically
from ..poses.capture import load_capture
from ..poses.given import workspace_poses
from ..poses.model import posed_images
from ..poses.recover import recover_poses
from ..resources import cache_folder
from ..scene.views import Capture
from ..workers import Workers
from .geometry import Views
from .scenes import Scene

VERSION = 1  # of the file and of the method: raising it has all scenes fitted anew
MAX_VIEWS = 48  # evenly spaced; twice the most frames of a step
FIT = FitSettings(gaussians=15_000, long_side=256, steps=400, sh_degree=0)  # only its depth is used
MIN_ALPHA = 0.5
SOLIDITY = 2.0  # added to opacity logits, so that the first surface decides a pixel's depth


@dataclass(frozen=True)
class FittedGeometry:
    file: Path
    count: int

    def __len__(self) -> int:
        return self.count

    def views(self, indices: Sequence[int]) -> Views:
        try:
            stored = safetensors.torch.load_file(self.file)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{self.file}: was damaged or removed during training") from error
        return Views(**{name: tensor[list(indices)] for name, tensor in stored.items()})


def fitted_geometry(scene: Scene, side: int, device: torch.device, workers: Workers) -> FittedGeometry:
    """Raises InputError if the scene gets no poses. Of processes that share a cache, one does the work."""
    workspace = find_workspace(scene.root)
    entries = tuple(Entry(name, scene.folder / name) for name in scene.photos)
    model_files = [scene.root / name for name in workspace.model_files] if workspace else []
    states = [
        (path.name, path.stat().st_size, path.stat().st_mtime_ns)
        for path in (*(entry.path for entry in entries), *model_files)
        if path.exists()
    ]
    key = hashlib.sha256(json.dumps([VERSION, repr(FIT), side, scene.photos, states]).encode()).hexdigest()
    file = cache_folder("geometry") / f"views-{key[:24]}.safetensors"
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        if not _stored_count(file):
            capture = _capture(Collection(scene.root, entries, (), workspace, None, ()), workers)
            fit = Fit(capture, None, FIT, device)
            for _ in range(FIT.steps):
                fit.step()
            views = _views(capture, fit.result(), side)
            write_atomically(
                file, safetensors.torch.save({f.name: getattr(views, f.name) for f in fields(views)})
            )
    return FittedGeometry(file, _stored_count(file))


def _stored_count(file: Path) -> int:
    """0 if the file is absent or damaged."""
    try:
        with safe_open(file, "pt") as stored:
            return stored.get_slice("depth").get_shape()[0]
    except (OSError, SafetensorError):
        return 0


def _capture(collection: Collection, workers: Workers) -> Capture:
    entries = collection.photos
    if poses := workspace_poses(collection):
        entries = _spaced([entries[index] for index in posed_images(poses.model, [e.name for e in entries])])
    else:
        entries = _spaced(entries)
        poses = recover_poses(entries, cache_folder("poses"), workers=workers)
    return load_capture(poses.model, entries, FIT.long_side, workers=workers)[0]


def _spaced(entries: Sequence[Entry]) -> tuple[Entry, ...]:
    places = np.linspace(0, len(entries) - 1, min(len(entries), MAX_VIEWS)).round().astype(int)
    return tuple(entries[place] for place in places)


@torch.no_grad()
def _views(capture: Capture, fitted: Fitted, side: int) -> Views:
    def squeezed(image: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA))

    cameras, depths = [camera.resized(side, side) for camera in fitted.cameras], []
    for view, camera, transient in zip(capture.views, cameras, fitted.transients, strict=True):
        unknown = transient if view.valid is None else transient | ~view.valid
        depths.append(_depth(fitted.splats, camera) * (squeezed(unknown.astype(np.float32)) == 0))
    return Views(
        rgb=torch.stack([squeezed(view.rgb) for view in capture.views]),
        depth=torch.stack(depths),
        world_to_camera=torch.stack([camera.world_to_camera.cpu() for camera in cameras]),
        intrinsics=torch.tensor([[c.fx, c.fy, c.cx, c.cy] for c in cameras], dtype=torch.float32),
    )


def _depth(splats: Splats, camera: Camera) -> torch.Tensor:
    """[h, w], 0 where nothing is. Inverse depths are blended, or a glimpse of far sky would swamp them."""
    z = (splats.means @ camera.world_to_camera[2, :3] + camera.world_to_camera[2, 3]).abs()
    unit = z.median()
    nearness = (unit / z.clamp(min=1e-3 * unit))[:, None].repeat(1, 3)
    solid = replace(splats, sh_dc=(nearness - 0.5) / SH_DC, opacity_logits=splats.opacity_logits + SOLIDITY)
    rendering = rasterize(solid, camera, sh_degree=0)
    blended = rendering.rgb[..., 0]
    return torch.where((rendering.alpha > MIN_ALPHA) & (blended > 0), unit * rendering.alpha / blended, 0)
