"""The `feedforward` method: one pass of the network, from photos to a scene."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ..core.collection.finding import Collection, Entry
from ..core.collection.thumbnails import read_thumbnails
from ..core.devices import network_device
from ..core.errors import InputError
from ..core.feedforward.memory import check_memory
from ..core.feedforward.photos import READ_SIDES, guess_scene
from ..core.feedforward.weights import Checkpoint
from ..core.poses.capture import known_cameras
from ..core.poses.given import workspace_poses
from ..core.reference.ranking import rank_references
from ..core.report.findings import Findings, Stopwatch, ranked
from ..core.scene.layout import up_direction
from ..core.scene.store import Scene
from .building import Built, ReconstructSettings
from .preparation import free_name


@dataclass(frozen=True)
class Passed:
    built: Built
    reference: Entry  # under its name in the scene
    points: dict[str, np.ndarray]  # by view: [P, 3] on the surfaces that it shows


def run_network(
    collection: Collection,
    reference: Entry | None,
    checkpoint: Checkpoint,
    settings: ReconstructSettings,
    watch: Stopwatch,
) -> Passed:
    """The reference is always a view, even one from outside."""
    entries, workers = list(collection.photos), settings.workers()
    if reference and reference not in entries:
        reference = replace(reference, name=free_name(reference.name, collection))
        entries.append(reference)
    device, _ = network_device(settings.device)
    check_memory(checkpoint, len(entries), device)
    given = workspace_poses(collection)
    previews = read_thumbnails(entries, READ_SIDES * checkpoint.sizes.side, workers, settings.max_pixels)
    names = [entry.name for entry in previews.entries]
    if reference and reference.name not in names:
        raise InputError(next(f.message for f in previews.failures if f.name == reference.name))
    if len(names) < 2:
        raise InputError(f"{previews.failures[0].message}; that leaves fewer than the 2 photos a scene needs")
    watch.lap("Reading")

    findings = Findings()
    if reference is None:
        ranking = rank_references(previews.thumbnails, workers=workers)
        reference = previews.entries[ranking.best]
        findings = Findings(ranking=ranked(ranking, names), notes=[ranking.note] if ranking.note else [])
        watch.lap("Choosing the reference")

    order = sorted(range(len(names)), key=lambda index: names[index] != reference.name)
    names = [names[index] for index in order]
    photos, sizes = [previews.thumbnails[i] for i in order], [previews.sizes[i] for i in order]
    guess = guess_scene(checkpoint.load(device), photos, sizes, progress=settings.progress)
    if not len(guess.splats):
        raise InputError(f"{checkpoint.path}: the network made no visible Gaussian of these photos")
    orientations = [photo.orientation for photo in photos]
    known, shift = known_cameras(given.model, names) if given else ({}, np.zeros(3))
    guess = guess.aligned(known) if len(known) >= 2 else guess.upright(orientations)
    watch.lap("Network")

    paths = {entry.name: entry.path for entry in entries}
    scene = replace(
        Scene.of_splats(guess.splats),
        shift=(shift[0].item(), shift[1].item(), shift[2].item()),
        looks=torch.zeros(len(names), 4, 3),
        cameras=dict(zip(names, guess.cameras, strict=True)),
        reference=reference.name,
        settings={"method": "feedforward", "poses": "network"},
        left_out={f.name: f.message.removeprefix(f"{paths[f.name]}: ") for f in previews.failures},
        icc_profile=photos[0].icc_profile,
        up=up_direction(guess.cameras, orientations) if len(known) >= 2 else np.array([0.0, -1.0, 0.0]),
        background=guess.background,
    )
    points = dict(zip(names, guess.points, strict=True))
    return Passed(Built(scene, findings, previews.failures), reference, points)
