"""The pictures of each step, and their targets. They depend only on the seed and the step's number.

V is a number of views, the reference first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor

from ...city.dataset import SKY, CityScene
from ...errors import InputError
from ..architecture import Architecture
from ..poses import Rig
from .appearance import ColourChange, degraded
from .framing import Framing, draw_size
from .recipes import Recipe

ATTEMPTS = 50  # at finding views whose files can be read


@dataclass(frozen=True)
class Shot:
    """One picture of a scene."""

    view: int
    light: int
    transients: bool
    framing: Framing

    def read(self, scene: CityScene) -> np.ndarray:
        """[h, w, 3] float32."""
        read = scene.with_transients if self.transients else scene.clean
        return self.framing.colours(read(self.view, self.light))


@dataclass(frozen=True)
class Example:
    """The world is the reference camera's, scaled so that the surfaces are a mean distance of 1 from it."""

    pictures: Tensor  # [V, h, w, 3] in 0..1
    targets: Tensor  # [V, h, w, 3]
    depth: Tensor  # [V, h, w]: z without transients, or 0 for the sky
    covered: Tensor  # [V, h, w] bool: by a transient, in `pictures`
    world_to_camera: Tensor  # [V, 4, 4]
    intrinsics: Tensor  # [V, 4]

    def rig(self) -> Rig:
        _, height, width = self.depth.shape
        return Rig(self.world_to_camera, self.intrinsics, width, height)

    def to(self, device: torch.device) -> "Example":
        return Example(*(getattr(self, field.name).to(device) for field in fields(self)))


@dataclass(frozen=True)
class Draw:
    """One process's share of a step. Its examples have one shape."""

    examples: Sequence[Example]
    unreadable: tuple[str, ...]  # a line for each file that had to be passed over


@dataclass(frozen=True)
class Sampler(torch.utils.data.Dataset):
    scenes: Sequence[CityScene]
    recipe: Recipe
    sizes: Architecture
    seed: int
    rank: int = 0
    processes: int = 1

    def __getitem__(self, step: int) -> Draw:
        random = np.random.default_rng([self.seed, step])
        count = int(random.integers(*self.recipe.views, endpoint=True))
        size = draw_size(self.sizes.side, self.sizes.patch, random)
        streams = random.spawn(self.recipe.batch)[self.rank :: self.processes]
        unreadable: list[str] = []
        examples = [self._example(count, size, stream, unreadable) for stream in streams]
        return Draw(examples, tuple(unreadable))

    def _example(
        self, count: int, size: tuple[int, int], random: np.random.Generator, unreadable: list[str]
    ) -> Example:
        """One damaged file must not end a day's work."""
        for _ in range(ATTEMPTS):
            scene = self.scenes[int(random.integers(len(self.scenes)))]
            shots = [
                Shot(view, int(random.integers(scene.lights)), transients, Framing.draw(size, random))
                for view, transients in draw_views(scene, count, self.recipe.transients, random)
            ]
            try:
                return make_example(scene, shots, self.recipe.targets == "inputs", random)
            except InputError as error:
                unreadable.append(str(error))
        raise InputError(f"{unreadable[-1]}; too few of the city's files can be read")


def draw_views(
    scene: CityScene, count: int, chance: float, random: np.random.Generator
) -> list[tuple[int, bool]]:
    """Different views, and whether each shows its transients: with `chance`, for as long as some are left."""
    left, drawn = random.permutation(scene.views).tolist(), []
    for _ in range(count):
        crowded = [view for view in left if scene.has_transients(view)] if random.random() < chance else []
        view = (crowded or left)[random.integers(len(crowded or left))]
        left.remove(view)
        drawn.append((view, bool(crowded)))
    return drawn


def make_example(
    scene: CityScene, shots: Sequence[Shot], copying: bool = False, random: np.random.Generator | None = None
) -> Example:
    """The targets are clean and in the first shot's light, or if `copying` the shots themselves.

    With `random`, each picture's appearance is augmented.
    """
    shown = [shot.read(scene) for shot in shots]
    changes = [ColourChange.draw(picture, random) if random else ColourChange() for picture in shown]
    if copying:
        targets = [change(picture) for change, picture in zip(changes, shown, strict=True)]
    else:
        relit = (replace(shot, light=shots[0].light, transients=False) for shot in shots)
        targets = [changes[0](shot.read(scene)) for shot in relit]
    if random:
        shown = [change(degraded(picture, random)) for change, picture in zip(changes, shown, strict=True)]
    covered = [
        shot.framing.samples(np.float32(shot.transients) * scene.transient_mask(shot.view)) > 0
        for shot in shots
    ]
    depth, rig = _geometry(scene, shots)
    pictures, wanted, masks = (torch.from_numpy(np.stack(arrays)) for arrays in (shown, targets, covered))
    return Example(pictures, wanted, depth, masks, rig.world_to_camera, rig.intrinsics)


def _geometry(scene: CityScene, shots: Sequence[Shot]) -> tuple[Tensor, Rig]:
    width, height = shots[0].framing.size
    poses, intrinsics, depths = np.tile(np.eye(4), (len(shots), 1, 1)), [], []
    for pose, shot in zip(poses, shots, strict=True):
        record = scene.manifest.views[shot.view]
        turn, focals, stretch = shot.framing.camera(record.focal / scene.size)
        pose[:3] = turn @ record.world_to_camera
        intrinsics.append([*focals, width / 2, height / 2])
        depths.append(shot.framing.samples(scene.depth(shot.view)) * stretch)
    relative = torch.tensor(poses @ np.linalg.inv(poses[0]), dtype=torch.float32)
    rig = Rig(relative, torch.tensor(intrinsics, dtype=torch.float32), width, height)
    depth = torch.from_numpy(np.stack(depths)).nan_to_num(SKY, SKY).clamp(min=SKY)
    distances = rig.points(depth).norm(dim=3)[depth != SKY]
    scale = distances.mean() if len(distances) else 1
    rig.world_to_camera[:, :3, 3] /= scale
    return depth / scale, rig
