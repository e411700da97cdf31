"""Rendering one scene into its folder: every view under every light, with depths and transients."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import partial
from pathlib import Path

import numpy as np

from ..output.folder import Output
from .assets import Assets
from .cameras import draw_shot
from .dataset import SceneFiles, SceneManifest, encode_depth, encode_mask, encode_picture
from .denoising import CONVERGED, Denoiser
from .developing import develop, meter
from .recipe import Recipe
from .shapes import Random
from .skies import Light
from .street import build_street
from .tracer import Meshes, Stage
from .transients import draw_transients

_METERED_VIEWS, _METER_SIZE, _METER_SAMPLES = 8, 16, 4


class _Stream(IntEnum):
    """Each has its own random numbers, so a resumed job draws what an unbroken one would."""

    STREET, LIGHTS, SHOT, CHOICE, TRANSIENTS, EXPOSURE, NOISE = range(7)


class Shoot:
    def __init__(self, number: int, recipe: Recipe, assets: Assets, output: Output) -> None:
        self.number, self.recipe, self.output = number, recipe, output
        self.files, self.library = SceneFiles(output.folder), assets.library()
        self.street = build_street(self._random(_Stream.STREET), self.library)
        self.shots = [
            draw_shot(self._random(_Stream.SHOT, view), self.street, aim_low=recipe.aim_low)
            for view in range(recipe.views)
        ]
        self.sky_height = min(max(2 * recipe.size, 64), 1024)
        self.lights = assets.lights(self._random(_Stream.LIGHTS), recipe.lights, self.sky_height)
        self.meshes = Meshes.of(self.street.model)
        self.stage = Stage(self.sky_height, self.meshes)
        self.gains = [self._meter(index, light) for index, light in enumerate(self.lights)]

    def run(self) -> Iterator[None]:
        """Write what is missing. Yields after each view."""
        recipe, crowded = self.recipe, self._crowded_views()
        for view in range(recipe.views):
            if not all(map(self.output.has, self.files.of_view(view, recipe.lights, view in crowded))):
                self._view(view, transients=view in crowded)
            yield
        manifest = SceneManifest(
            size=recipe.size,
            lights=[light.description for light in self.lights],
            views=[
                shot.record(recipe.size, transients=view in crowded) for view, shot in enumerate(self.shots)
            ],
        )
        self.output.write(self.files.manifest, manifest.encode())

    def _view(self, view: int, *, transients: bool) -> None:
        shot, size = self.shots[view], self.recipe.size
        self.output.write(self.files.depth(view), encode_depth(self.stage.depth(shot, size)))
        self._photograph(self.stage, view, partial(self.files.clean, view))
        if transients:
            things = draw_transients(self._random(_Stream.TRANSIENTS, view), self.street, shot, self.library)
            stage = Stage(self.sky_height, self.meshes, Meshes.of(things))
            self.output.write(self.files.mask(view), encode_mask(stage.differs_from(self.stage, shot, size)))
            self._photograph(stage, view, partial(self.files.transient, view))

    def _photograph(self, stage: Stage, view: int, path_of: Callable[[int], Path]) -> None:
        """All of a view's pictures share their rays, so they differ by light and transients, not by noise."""
        missing = [light for light in range(self.recipe.lights) if not self.output.has(path_of(light))]
        samples, seed = self.recipe.samples, int(self._random(_Stream.NOISE, view).integers(1 << 16))
        rays = self.shots[view], self.recipe.size, samples, seed
        denoise = Denoiser(stage.guides(*rays), samples) if missing and samples < CONVERGED else None
        for light in missing:
            stage.set_light(self.lights[light])
            radiance = stage.radiance(*rays)
            picture = develop(denoise(radiance) if denoise else radiance, self.gains[light])
            self.output.write(path_of(light), encode_picture(picture))

    def _meter(self, index: int, light: Light) -> np.ndarray:
        """One exposure for all views under a light, or they could not be pictures of one coloured scene."""
        self.stage.set_light(light)
        glances = [
            self.stage.radiance(shot, _METER_SIZE, _METER_SAMPLES, 0) for shot in self.shots[:_METERED_VIEWS]
        ]
        return meter(self._random(_Stream.EXPOSURE, index), np.array(glances))

    def _crowded_views(self) -> set[int]:
        """Remainders carry from scene to scene, so the city as a whole has the share that was asked for."""
        each = self.recipe.transient_share * self.recipe.views
        count = int(each * (self.number + 1) + 0.5) - int(each * self.number + 0.5)
        return set(self._random(_Stream.CHOICE).permutation(self.recipe.views)[:count].tolist())

    def _random(self, stream: _Stream, index: int = 0) -> Random:
        return np.random.default_rng(
            np.random.SeedSequence(self.recipe.seed, spawn_key=(self.number, stream, index))
        )
