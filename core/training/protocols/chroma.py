"""The experiment of table 1 in CHROMA (Shin et al. 2025, https://arxiv.org/abs/2507.15748).

Does harmonizing the photos first make a plain splat fit better? Four scenes are fitted with one budget and
seed, and rendered from the held-out cameras:

    uncorrected        the photos as they are
    colour-transfer    each photo alone gets the reference's mean colour and covariance
    learned-grids      the photos as they are, with a bilateral grid per view that the fit learns and drops
    harmonized         the photos as our harmonizer corrects them

No held-out photo has a part in choosing the reference, in harmonizing or in fitting.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ....kernels.slicing.arrays import apply_grid
from ...datasets.benchmarks import Benchmark
from ...errors import InputError
from ...harmonize.estimate import choose_reference, harmonize
from ...harmonize.photo_set import PhotoSet, read_photos
from ...io.collection import PhotoEntry
from ...io.image import Thumbnail
from ...models.chroma.weights import ChromaWeights
from ...runtime import Workers, run_steps
from ...sfm.model import model_tracks
from ...splat.config import FitConfig
from ...splat.render import render_image
from ...splat.trainer import SplatTrainer
from ...splat.views import Capture, load_capture
from .scoring import Predictions, with_own_points


@dataclass(frozen=True)
class Correction:
    """One row's treatment of the training photos."""

    name: str
    grids: Mapping[str, np.ndarray]  # by the photos' names; a photo that has none stays as it is
    seconds: float  # that it took to find them
    fit: FitConfig


class HarmonizingExperiment:
    """Fits plain scenes to a benchmark's training photos, and renders their test views.

    Args:
        benchmark: The posed photos, and their split.
        fit: The budget and seed of every fit. Its appearance model is switched off.
        workers: Threads, and the display of progress.
        max_pixels: Larger photos are refused.
    """

    def __init__(self, benchmark: Benchmark, fit: FitConfig, workers: Workers, max_pixels: int) -> None:
        self._benchmark, self._workers, self._max_pixels = benchmark, workers, max_pixels
        self._fit = replace(fit, appearance="none", mask_transients=False)
        test, self._test_origin = self._load(benchmark.test, {})
        self.test_views = test.views

    def read_training_photos(self, reference: PhotoEntry | None) -> PhotoSet:
        """Read thumbnails of them and of the reference. One that fails would stop every fit, so it raises."""
        photos = read_photos(
            self._benchmark.train, reference, workers=self._workers, max_pixels=self._max_pixels
        )
        if photos.failures:
            failure = photos.failures[0]
            raise InputError(f"{failure.message}; or leave it out", settings=[*failure.settings, "exclude"])
        return photos

    def corrections(
        self, photos: PhotoSet, weights: ChromaWeights | None, *, matching: bool, device: str
    ) -> tuple[PhotoEntry, list[Correction]]:
        """Estimate the table's four corrections. The arguments are those of `harmonize`.

        Returns:
            The reference, which is chosen among the training photos if they have none; and the corrections.
        """
        workers, start = self._workers, time.perf_counter()
        photos = choose_reference(photos, workers)
        others = {name: index for index, name in enumerate(photos.own_names) if index != photos.reference}
        shared_seconds, start = time.perf_counter() - start, time.perf_counter()

        target = photos.reference_thumbnail
        transferred = {name: colour_transfer_grid(photos.thumbnails[i], target) for name, i in others.items()}
        transfer_seconds, start = time.perf_counter() - start, time.perf_counter()

        tracks = model_tracks(self._benchmark.model, photos.own_names)
        result = harmonize(
            photos,
            weights,
            matching=matching,
            tracks=tracks,
            workers=workers,
            seed=self._fit.seed,
            device=device,
        )
        harmonized = {name: result.grids[index] for name, index in others.items()}
        return photos.reference_entry, [
            Correction("uncorrected", {}, 0, self._fit),
            Correction("colour-transfer", transferred, shared_seconds + transfer_seconds, self._fit),
            Correction("learned-grids", {}, 0, replace(self._fit, appearance="grids")),
            Correction("harmonized", harmonized, shared_seconds + time.perf_counter() - start, self._fit),
        ]

    def predict(self, correction: Correction, device: torch.device) -> Predictions:
        """Fit a scene to the corrected training photos, and render the test views."""
        start, train = time.perf_counter(), self._benchmark.train
        capture, origin = self._load(train, correction.grids)
        trainer = SplatTrainer(with_own_points(capture, self._workers), None, correction.fit, device)
        run_steps(trainer, lambda: None, progress=self._workers.show_progress)
        splats = trainer.result().splats
        seconds = correction.seconds + time.perf_counter() - start
        splats = replace(splats, means=splats.means + torch.from_numpy(origin - self._test_origin).float())
        pictures = [render_image(splats, view.camera).rgb8() for view in self.test_views]
        return Predictions(pictures, seconds, tuple(entry.name for entry in train))

    def _load(
        self, entries: Sequence[PhotoEntry], grids: Mapping[str, np.ndarray]
    ) -> tuple[Capture, np.ndarray]:
        """Load corrected views, and the [3] point of the model's world that is their origin."""
        return load_capture(
            self._benchmark.model,
            entries,
            self._fit.long_side,
            workers=self._workers,
            recolour=lambda name, rgb: apply_grid(grids[name], rgb) if name in grids else rgb,
            max_pixels=self._max_pixels,
        )


def colour_transfer_grid(photo: Thumbnail, reference: Thumbnail) -> np.ndarray:
    """Match a photo's mean colour and covariance to the reference's, as a constant [12, 2, 2, 2] grid.

    Pitié and Kokaram (2007), "The linear Monge-Kantorovitch linear colour mapping for example-based colour
    transfer".
    """
    (mean, covariance), (target_mean, target_covariance) = _moments(photo), _moments(reference)
    root = _square_root(covariance)
    inverse = np.linalg.inv(root)
    linear = inverse @ _square_root(root @ target_covariance @ root) @ inverse
    matrix = np.c_[linear, target_mean - linear @ mean].astype(np.float32)
    return np.tile(matrix.reshape(12, 1, 1, 1), (2, 2, 2))


def _moments(photo: Thumbnail) -> tuple[np.ndarray, np.ndarray]:
    rgb = photo.unit_rgb()
    colours = rgb[photo.valid] if photo.valid is not None and photo.valid.any() else rgb.reshape(-1, 3)
    ridge = 1e-6 * np.eye(3)  # a grey photo has no variance in two directions
    return colours.mean(axis=0, dtype=float), np.cov(colours.T, bias=True) + ridge


def _square_root(symmetric: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(symmetric)
    return vectors * np.sqrt(values.clip(0)) @ vectors.T
