"""A look from colours alone, for a photo that cannot be found in the scene."""

from collections.abc import Sequence

import numpy as np
import torch

from ...kernels.rasterize.inputs import Camera, Splats
from ..photos.thumbnail import Thumbnail
from ..render.drawing import draw

_QUANTILES = np.linspace(0.05, 0.95, 19)
_GAINS = (0.1, 3.0)
_BALANCE = (0.7, 1.4)  # of a channel's gain to the others': more comes from the subject, not from the light


def look_by_statistics(splats: Splats, photo: Thumbnail, views: Sequence[Camera]) -> torch.Tensor | None:
    """A [4, 3] look: per channel, the line that takes the scene's quantiles to the photo's.

    None if the views show nothing.
    """
    pictures = [draw(splats, view) for view in views]
    seen = np.concatenate([picture.rgb[picture.alpha > 0.5] for picture in pictures]).clip(0, 1)
    if not len(seen):
        return None
    wanted = photo.unit_rgb().reshape(-1, 3) if photo.valid is None else photo.unit_rgb()[photo.valid]
    ours, theirs = (np.quantile(colours, _QUANTILES, axis=0) for colours in (seen, wanted))
    gains = np.clip((theirs.std(axis=0) + 0.01) / (ours.std(axis=0) + 0.01), *_GAINS)
    gains = np.median(gains) * np.clip(gains / np.median(gains), *_BALANCE)
    offsets = np.median(theirs - gains * ours, axis=0)
    return splats.sh_dc.new_tensor(np.vstack([np.diag(gains - 1), offsets]))
