"""Posed photos, split into those to fit to and those to score on, from any of the layouts that we read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pycolmap

from ..collection.finding import Collection, Entry, find_photos
from ..colmap.workspace import find_workspace
from ..errors import InputError
from ..poses.given import workspace_poses
from ..poses.model import posed_images
from ..poses.recover import recover_poses
from ..resources import cache_folder
from ..wording import count, first_few
from ..workers import Workers
from .osr import PARTS, find_osr, osr_model
from .splits import Split, find_split


@dataclass(frozen=True)
class Dataset:
    collection: Collection
    model: pycolmap.Reconstruction
    train: tuple[Entry, ...]  # in natural order, each with a pose; at least two
    test: tuple[Entry, ...]  # at least one
    split: str  # for the user
    notes: tuple[str, ...]


def find_dataset(root: Path, exclude: Sequence[str], masks: Path | None) -> Collection:
    """The photos of a NeRF-OSR or Photo Tourism scene, a workspace or a plain folder."""
    if folder := find_osr(root):
        found = find_photos(folder, exclude, masks)
        photos = [e for e in found.photos if e.name.startswith(tuple(f"{part}/rgb/" for part in PARTS))]
        return replace(found, photos=tuple(photos))
    is_tourism = not find_workspace(root) and find_workspace(root / "dense")
    return find_photos(root / "dense" if is_tourism else root, exclude, masks)


def load_dataset(collection: Collection, *, workers: Workers, seed: int, max_pixels: int) -> Dataset:
    """Poses that are not given are recovered, from all the photos together."""
    root, photos, notes = collection.root, collection.photos, [*collection.notes]
    if find_osr(root):
        model = osr_model(root, photos)
        train, test = (frozenset(e.name for e in photos if e.name.startswith(part)) for part in PARTS)
        split = Split(train, test, "the folders train and test")
    else:
        poses = workspace_poses(collection) or recover_poses(
            photos, cache_folder("poses"), workers=workers, seed=seed, max_pixels=max_pixels
        )
        model, names = poses.model, [entry.name for entry in photos]
        folders = [root, root.resolve().parent] if root.resolve().name == "dense" else [root]
        split = find_split(folders, [names[index] for index in posed_images(model, names)])
        notes += [*poses.notes, *split.notes]
        if lost := [failure.name for failure in poses.left_out]:
            notes.append(f"{root}: {count(len(lost), 'photo')} left out, with no pose: {first_few(lost)}")

    sizes = f"{count(len(split.train), 'photo')} to fit to, {len(split.test):,} held out ({split.source})"
    if len(split.train) < 2 or not split.test:
        raise InputError(f"{root}: has {sizes}; it takes at least 2 and 1")
    return Dataset(
        collection,
        model,
        train=tuple(entry for entry in photos if entry.name in split.train),
        test=tuple(entry for entry in photos if entry.name in split.test),
        split=sizes,
        notes=tuple(notes),
    )
