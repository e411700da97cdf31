"""The demo: draw a scene, photograph it with cameras that disagree, and harmonize the photos."""

from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import torch

from ..core.isp.full_size import simulate_full_size
from ..core.isp.parameters import IspParameters
from ..core.output.atomic import atomic_file, write_atomically
from ..core.photos.formats import PhotoFormat
from ..core.photos.photo import Photo
from ..core.photos.reading import read_photo
from ..core.photos.writing import encode_photo
from ..core.sample.harbour import draw_harbour
from ..core.sample.picture import join_views, stack_panels
from ..core.sample.views import View, cut_views
from .harmonize import HarmonizeSettings, harmonize_photos

_WIDTH, _HEIGHT = 1600, 600
# Per photo: exposure, warmth and vignetting in stops, then gamma. None clips so much that the scene is lost.
_LOOKS = (
    (-0.2, 0.35, 0.8, 0.85),
    (-1.9, -0.15, 0.3, 1.0),
    (0.1, -0.3, 0.0, 0.7),
    (0.0, 0.0, 0.0, 1.0),
    (-1.3, 0.3, 0.6, 1.1),
    (0.2, 0.1, 0.2, 0.65),
    (-0.9, -0.35, 1.0, 1.2),
)
_VIEWS, _REFERENCE = len(_LOOKS), 3


@dataclass(frozen=True)
class DemoResult:
    photos: Path
    harmonized: Path
    picture: Path
    psnr_before: float  # dB against the scene as drawn, the mean over all photos but the reference
    psnr_after: float


def run_demo(folder: Path, *, progress: bool = False) -> DemoResult:
    """Fill `folder`, replacing what an earlier run left there. Needs no network."""
    photos, harmonized, picture = folder / "photos", folder / "harmonized", folder / "before-after.png"
    truth = cut_views(draw_harbour(0, _WIDTH, _HEIGHT), _VIEWS, 800, 600)
    names = [f"view-{number + 1}.jpg" for number in range(_VIEWS)]
    for name, view, look in zip(names, truth, _LOOKS, strict=True):
        taken = Photo(simulate_full_size(view.rgb, _camera(*look)))
        write_atomically(photos / name, encode_photo(taken, PhotoFormat.JPEG))

    settings = HarmonizeSettings(overwrite=True, progress=progress)
    harmonize_photos(photos, harmonized, ref=photos / names[_REFERENCE], settings=settings)

    before, after = (
        [replace(view, rgb=read_photo(source / name).rgb) for name, view in zip(names, truth, strict=True)]
        for source in (photos, harmonized)
    )
    panels = {
        f"Before: {_VIEWS} overlapping photos, joined without blending": join_views(before, _WIDTH, _HEIGHT),
        "After chroma harmonize, with the middle photo as the reference": join_views(after, _WIDTH, _HEIGHT),
    }
    with atomic_file(picture) as staged:
        stack_panels(panels).save(staged, "PNG")
    return DemoResult(photos, harmonized, picture, _mean_psnr(before, truth), _mean_psnr(after, truth))


def _camera(exposure: float, warmth: float, vignetting: float, gamma: float) -> IspParameters:
    return replace(
        IspParameters.neutral(1),
        exposure=torch.tensor([exposure]).exp2(),
        white_balance=torch.tensor([[warmth, 0, -warmth]]).exp2(),
        vignetting=torch.tensor([vignetting]),
        gamma=torch.tensor([gamma]),
    )


def _mean_psnr(views: list[View], truth: list[View]) -> float:
    each = [cv2.PSNR(view.rgb, true.rgb) for view, true in zip(views, truth, strict=True)]
    return float(np.delete(each, _REFERENCE).mean())
