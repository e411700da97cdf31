"""The cameras that a render can use: the scene's own, a model's, and a path through either."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ...kernels.rasterize.inputs import Camera
from ..collection.finding import matches_glob
from ..collection.pairing import pair_names
from ..collection.walking import portable_name
from ..errors import InputError
from ..scene.layout import poses_of, subject_points, upright_turns, viewing_distance
from ..scene.store import Scene
from ..wording import count, first_few
from .drawing import Viewpoint
from .framing import framing_views, views_about

_PATH_SIDE = 960


@dataclass(frozen=True)
class Viewpoints:
    """Each dictionary is by the images' names, and may be empty."""

    scene: Scene
    own: dict[str, Viewpoint]  # the scene's, its reference first
    given: dict[str, Viewpoint]  # the model's
    chosen: dict[str, Viewpoint]  # the model's or else the scene's, without those excluded
    model: Path | None  # its folder
    notes: tuple[str, ...]

    @cached_property
    def overview(self) -> list[Camera]:
        """At least one camera; together they show the scene."""
        if cameras := _cameras(self.own or self.given):
            return cameras
        points, home = subject_points(self.scene.splats), self.scene.home
        if home:
            return views_about(home, points, self.scene.up)
        return framing_views(points, z_up=self.scene.z_up)

    def named(self, name: str) -> Viewpoint:
        for known in (self.given, self.own):
            if pairs := pair_names([name], known):
                return known[pairs[name]]
        if names := list(self.given or self.own):
            where = self.model or "the scene"
            raise InputError(f"--ref-camera {name}: {where} has no such image, only {first_few(names)}")
        raise InputError(f"--ref-camera {name}: a lone PLY has no cameras; give them with --cameras")

    def likely_for(self, file_name: str) -> list[Camera]:
        """Where to look first for a photo: at cameras of the same name, or else at those asked for."""
        known = self.own | self.given
        namesakes = {name: view for name, view in known.items() if name.rpartition("/")[2] == file_name}
        return _cameras(namesakes or self.given)

    def along_path(self, size: tuple[int, int] | None, frames: int | None, rate: int) -> dict[str, Viewpoint]:
        from .path import smooth_loop  # imports much of SciPy, which is slow

        first = portable_name(self.scene.reference or "")
        views = _cameras({name: self.chosen[name] for name in sorted(self.chosen, key=lambda n: n != first)})
        views = views or self.overview
        distance = viewing_distance(subject_points(self.scene.splats), poses_of(views)[1])
        up = self.scene.up
        path = smooth_loop(views, distance, size or _frame_size(views, up), frames, rate, up)
        return {f"frame-{index:05}": Viewpoint(camera) for index, camera in enumerate(path)}


def gather_viewpoints(scene: Scene, model: Path | None, exclude: Sequence[str]) -> Viewpoints:
    names = sorted(scene.cameras, key=lambda name: name != scene.reference)
    own = {portable_name(name): Viewpoint(scene.cameras[name]) for name in names}
    given: dict[str, Viewpoint] = {}
    notes: list[str] = []
    if model is not None:
        from .cameras import find_model, viewpoints_of  # imports pycolmap, which is slow

        model, reconstruction, notes = find_model(model)
        given = viewpoints_of(reconstruction, model, scene.shift)
    offered = given or own
    notes += [
        f"--exclude {g}: matches no image" for g in exclude if not any(matches_glob(n, g) for n in offered)
    ]
    chosen = {name: view for name, view in offered.items() if not any(matches_glob(name, g) for g in exclude)}
    if offered and not chosen:
        raise InputError(
            f"{model or 'the scene'}: --exclude leaves none of its {count(len(offered), 'image')}"
        )
    return Viewpoints(scene, own, given, chosen, model, tuple(notes))


def _cameras(viewpoints: dict[str, Viewpoint]) -> list[Camera]:
    return [viewpoint.camera for viewpoint in viewpoints.values()]


def _frame_size(views: Sequence[Camera], up: np.ndarray | None) -> tuple[int, int]:
    """The first view's shape, upright, in the even numbers that video needs."""
    sideways = upright_turns(poses_of(views)[0], up)[0, 0, 0] == 0
    sides = (views[0].width, views[0].height)[:: -1 if sideways else 1]
    width, height = (2 * max(1, round(_PATH_SIDE / 2 * side / max(sides))) for side in sides)
    return width, height
