"""The frames of each step. They depend only on the seed and its number, so there is no state to save."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..photos.samples import to_8_bits
from ..photos.thumbnail import read_thumbnail
from . import crops
from .geometry import Geometry, Views
from .recipes import Recipe
from .scenes import Scene
from .staging import staged_views
from .variation import Variation

SOURCE_SIDES = 3  # photos are decoded at this many times the network's side, which leaves room to crop
CACHED_PHOTOS = 1024  # per process: about 1 GB at the paper's size
MAX_STRIDE = 8  # between neighbouring frames of a step, so that those of a long video still overlap
ATTEMPTS = 50  # at finding a scene whose photos can be read


@dataclass(frozen=True)
class Posed:
    """A scene for the rendering loss."""

    name: str
    geometry: Geometry
    paired: bool  # its photos agree, so they are also varied and supervised


@dataclass(frozen=True)
class Corpus:
    scenes: Sequence[Scene] = ()  # consistent views
    singles: Sequence[Scene] = ()
    posed: Sequence[Posed] = ()


@dataclass(frozen=True)
class Example:
    """The frames of one scene, the reference first."""

    frames: Tensor  # [1 + N, S, S, 3] uint8
    paired: bool = True  # they agree, and so are the targets of their varied copies
    views: Views | None = None  # their geometry


@dataclass(frozen=True)
class Draw:
    """One process's share of a step: b examples."""

    examples: Sequence[Example]
    slots: Tensor  # [b] their places in the whole step
    variation: Variation  # of the whole step
    unreadable: tuple[str, ...]  # a line for each photo that had to be passed over

    def paired(self, device: torch.device) -> Tensor:
        """[b] bool."""
        return torch.tensor([example.paired for example in self.examples], device=device)

    def pairs(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Inputs and targets, both [b, 1 + N, S, S, 3] in 0..1. An unpaired example is left as it is."""
        frames = torch.stack([example.frames for example in self.examples]).to(device) / 255
        inputs, targets = self.variation.apply(frames, self.slots)
        for index, example in enumerate(self.examples):
            if not example.paired:
                inputs[index] = targets[index] = frames[index]
        return inputs, targets


@dataclass(frozen=True)
class Sampler(torch.utils.data.Dataset):
    corpus: Corpus
    recipe: Recipe
    side: int
    seed: int
    rank: int = 0
    processes: int = 1

    def __getitem__(self, step: int) -> Draw:
        recipe, random = self.recipe, np.random.default_rng([self.seed, step])
        count = int(random.integers(*recipe.frames, endpoint=True))
        generator = torch.Generator().manual_seed(int(random.integers(2**63)))
        variation = Variation.draw(recipe.batch, count - 1, recipe.isp, generator)
        streams = random.spawn(recipe.batch)
        slots = range(self.rank, recipe.batch, self.processes)
        unreadable: list[str] = []
        examples = [self._readable_example(count, streams[slot], unreadable) for slot in slots]
        return Draw(examples, torch.tensor(slots), variation, tuple(unreadable))

    def _readable_example(self, count: int, random: np.random.Generator, unreadable: list[str]) -> Example:
        """One damaged photo among millions must not end a day's work."""
        for _ in range(ATTEMPTS):
            try:
                return self._example(count, random)
            except InputError as error:
                unreadable.append(str(error))
        raise InputError(f"{unreadable[-1]}; too few of the training photos can be read")

    def _example(self, count: int, random: np.random.Generator) -> Example:
        corpus = self.corpus
        if corpus.posed and (
            not (corpus.scenes or corpus.singles) or random.random() < self.recipe.unpaired_share
        ):
            scene = corpus.posed[int(random.integers(len(corpus.posed)))]
            views = scene.geometry.views(nearby_views(len(scene.geometry), count, random).tolist())
            return Example(views.rgb, scene.paired, views)
        return Example(torch.from_numpy(self._frames(count, random)))

    def _frames(self, count: int, random: np.random.Generator) -> np.ndarray:
        scenes, singles = self.corpus.scenes, self.corpus.singles
        if singles and (not scenes or random.random() < self.recipe.single_share):

            def any_photo() -> np.ndarray:
                single = singles[int(random.integers(len(singles)))]
                return _read(single.folder / single.photos[0], SOURCE_SIDES * self.side)

            return staged_views(any_photo, count, self.side, random)
        scene = scenes[int(random.integers(len(scenes)))]
        photos, quads = nearby_views(len(scene.photos), count, random), crops.view_quads(count, random)
        pixels = [_read(scene.folder / scene.photos[photo], SOURCE_SIDES * self.side) for photo in photos]
        quads = crops.reoriented(quads, random)
        return np.stack([crops.cut(*pair, self.side) for pair in zip(pixels, quads, strict=True)])


def nearby_views(available: int, count: int, random: np.random.Generator) -> np.ndarray:
    """[count] indices from one stretch of a sequence, shuffled. They repeat only if there are too few."""
    longest = min(MAX_STRIDE, max(1, available // (4 * count)))
    span = min(available, count * int(random.integers(1, longest, endpoint=True)))
    return random.integers(available - span, endpoint=True) + np.resize(random.permutation(span), count)


@lru_cache(CACHED_PHOTOS)
def _read(path: Path, long_side: int) -> np.ndarray:
    """[h, w, 3] uint8."""
    return to_8_bits(read_thumbnail(path, long_side).rgb)
