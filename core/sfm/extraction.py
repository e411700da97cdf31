"""Feature extraction for pose recovery: a photo's keypoints, and what its file says of its camera.

Keypoints are in *working pixels*, which are the stored image's times `ImageFeatures.scale`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pycolmap

from ..io.collection import PhotoEntry
from ..io.image import Thumbnail, read_header, read_metadata, read_thumbnail
from ..io.photo import working_memory
from ..runtime import MemoryBudget
from .features import IDENTITY_VIEW, AffineView, SiftFeatures, extract_sift
from .intrinsics import PANORAMA, PANORAMA_PRIOR, IntrinsicsPrior, read_intrinsics_prior
from .lens import WHOLE_FRAME, Window
from .wide_angle import find_panorama, in_whole_frame


@dataclass(frozen=True)
class ExtractionConfig:
    """At what size keypoints are found, and how many."""

    working_side: int = 1280  # pixels; every limit in pixels is meant at this size or below
    keypoints: int = 4096  # in the plain view
    panorama_factor: float = 1.6  # a panorama gets so many times that side, and those keypoints
    preview_side: int = 480  # pixels; enough to tell which photos overlap
    preview_keypoints: int = 600
    max_threads: int = 6  # each holds a pyramid of some 160 MB


@dataclass(frozen=True)
class ImageFeatures(SiftFeatures):
    """All that pose recovery keeps of a photo."""

    entry: PhotoEntry
    size: tuple[int, int]  # the stored width and height; of a cropped panorama, its whole frame's
    orientation: int  # EXIF's
    prior: IntrinsicsPrior
    window: Window = WHOLE_FRAME  # the part of that frame which it shows

    @property
    def scale(self) -> float:
        """Working pixels per stored pixel."""
        return max(self.extent) / max(self.size)

    def initial_camera(self, camera_id: int) -> pycolmap.Camera:
        """Guess the photo's camera, in working pixels."""
        return self.prior.camera(camera_id, *self.extent)

    def to_stored_size(self, camera: pycolmap.Camera) -> pycolmap.Camera:
        """Convert a camera from working pixels to the stored photo's."""
        params, (width, height) = camera.params.copy(), self.size
        params[
            [*camera.focal_length_idxs(), *camera.principal_point_idxs(), *camera.metadata_params_idxs()]
        ] /= self.scale
        return pycolmap.Camera(
            camera_id=camera.camera_id, model=camera.model, width=width, height=height, params=params
        )


@dataclass(frozen=True)
class FeatureExtractor:
    """Reads photos and extracts their features, within a memory budget.

    It keeps no pixels: a photo is read again in the rare case that it needs more views.
    """

    max_pixels: int
    config: ExtractionConfig = field(default_factory=ExtractionConfig)
    budget: MemoryBudget = field(default_factory=MemoryBudget)

    def extract(self, entry: PhotoEntry) -> ImageFeatures:
        """Read a photo's intrinsics prior, and extract the features of its plain view."""
        header, metadata = read_header(entry.path, self.max_pixels), read_metadata(entry.path)
        size = header.width, header.height
        prior, side = read_intrinsics_prior(metadata.exif, size), float(self.config.working_side)
        if window := find_panorama(metadata, size, lambda: self._read(entry, self.config.preview_side)):
            size = round(size[0] / window[2]), round(size[1] / window[3])
            prior, side = PANORAMA_PRIOR, self.config.panorama_factor * side
        scale = min(1.0, side / max(size))
        extent = size[0] * scale, size[1] * scale
        image = ImageFeatures(entry, size, metadata.orientation, prior, window or WHOLE_FRAME, extent=extent)
        return self.add_views(image, [IDENTITY_VIEW])

    def extract_preview(self, entry: PhotoEntry) -> SiftFeatures:
        """Extract only a small copy's most distinct keypoints, for preemptive matching."""
        return extract_sift(self._read(entry, self.config.preview_side), self.config.preview_keypoints)

    def add_views(self, image: ImageFeatures, views: Sequence[AffineView]) -> ImageFeatures:
        """Extract the features of those `views` that the image lacks."""
        side = round(max(np.multiply(image.extent, image.window[2:])))
        factor = self.config.panorama_factor if image.prior.model == PANORAMA else 1
        thumbnail = in_whole_frame(self._read(image.entry, side), image.window)
        return image.with_views(thumbnail, views, round(factor * self.config.keypoints))

    def _read(self, entry: PhotoEntry, long_side: int) -> Thumbnail:
        with self.budget.reserve(working_memory(read_header(entry.path, self.max_pixels))):
            return read_thumbnail(entry.path, long_side, entry.mask, self.max_pixels)
