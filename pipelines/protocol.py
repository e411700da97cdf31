"""`wild3r evaluate DATASET`: Wild3R's protocol. Reconstruct from N photos, and score others."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field

from ..core.collection.finding import Entry
from ..core.devices import network_device
from ..core.errors import Chroma3dError, InputError
from ..core.experiments.cropping import SIDE, halves, square
from ..core.experiments.datasets import Dataset, find_dataset, load_dataset
from ..core.experiments.frames import Frame
from ..core.experiments.points import with_own_points
from ..core.experiments.staging import encode_view, write_workspace
from ..core.looks.transfer import transfer_look
from ..core.photos.thumbnail import Thumbnail
from ..core.poses.capture import load_capture
from ..core.render.drawing import Viewpoint, draw
from ..core.running.threads import thread_limit
from ..core.scene.store import Scene, read_scene
from ..core.scene.views import Capture, View
from ..core.wording import count
from ..kernels.rasterize.render import choose_backend
from .reconstruct import ReconstructSettings, open_weights, reconstruct_scene
from .scoring import Examiner, LpipsChoice, ScoreResult, load_lpips, open_pictures, tell

if TYPE_CHECKING:
    from ..core.feedforward.weights import Checkpoint as Weights

CONTEXT_SIZES = (4, 16, 64)
_NAMED = ("gaussians", "resolution", "steps", "sh_degree", "seed")  # in the protocol, where they are set
_READ_SIDE = 4 * SIDE  # so that most photos are resampled once, and the rest have pixels to spare


class ProtocolSettings(ReconstructSettings):
    """All of `ReconstructSettings` go on to the reconstruction."""

    views: tuple[Annotated[int, Field(ge=2)], ...] = ()  # by default those of 4, 16 and 64 that there are
    per_reference: bool = False  # a reconstruction for each test photo, with its half as the reference
    test_poses: Literal["paper", "fitted"] = "paper"  # for the feed-forward network alone
    lpips: LpipsChoice = "vgg"


@dataclass(frozen=True)
class _Answer:
    picture: np.ndarray  # [h, w, 3] uint8: a test photo's right half
    seconds: float  # of the reconstruction
    method: str
    notes: tuple[str, ...] = ()


_Method = Callable[[Capture, Sequence[View], ProtocolSettings], Iterator[_Answer]]


@dataclass(frozen=True)
class _Built:
    scene: Scene
    frame: Frame
    seconds: float
    method: str  # and where it ran
    notes: tuple[str, ...]


def evaluate_reconstruction(
    dataset: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    settings: ProtocolSettings | None = None,
) -> ScoreResult:
    """Score `reconstruct_scene` on a Photo Tourism or NeRF-OSR scene, a COLMAP workspace or a folder.

    A test photo's left half gives the look, and its right half is scored. `out` keeps the scored pictures.
    Raises InputError for unusable input.
    """
    settings = settings or ProtocolSettings()
    collection, workers = find_dataset(Path(dataset), settings.exclude, settings.masks), settings.workers()
    weights = open_weights(settings)
    method, others = _method(weights, settings), [weights.path] if weights else []
    kept = None if out is None else Path(out)
    with (
        open_pictures(
            kept, [collection], "protocol", settings, others=others, overwrite=settings.overwrite
        ) as output,
        thread_limit(workers.threads),
    ):
        data = load_dataset(collection, workers=workers, seed=settings.seed, max_pixels=settings.max_pixels)
        sizes, notes = _context_sizes(data, settings.views)
        order = np.random.default_rng(settings.seed).permutation(len(data.train))
        context = [data.train[index] for index in order[: max(sizes)]]
        capture = _squares(data, [*context, *data.test], settings)
        test = capture.views[len(context) :]
        lpips, why_not = load_lpips(settings.lpips, settings.device)
        examiner, rows = Examiner([halves(view)[1] for view in test], lpips, output), []
        for size in sizes:
            if recalled := examiner.recall(f"{size}-views"):
                row, remarks = recalled
            else:
                tell(settings, f"Scene: {size} views")
                chosen = Capture(capture.views[:size], capture.points, capture.seen[:size])
                answers = list(method(chosen, test, settings))
                pictures, seconds = [a.picture for a in answers], float(np.mean([a.seconds for a in answers]))
                row = examiner.row(f"{size}-views", pictures, seconds, context[:size])
                remarks = [answers[0].method, *(note for answer in answers for note in answer.notes)]
                examiner.remember(row, remarks)
            method_name, *own_notes = remarks
            notes += [f"{size} views: {note}" for note in own_notes]
            rows.append(row)

    return ScoreResult(
        protocol=f"Wild3R's: {method_name}",
        split=data.split,
        size=f"{SIDE // 2} x {SIDE}, the right half of a {SIDE} x {SIDE} crop",
        lpips=settings.lpips if lpips else None,
        rows=tuple(rows),
        failures=(),
        notes=tuple(dict.fromkeys([*data.notes, *why_not, *notes])),
    )


def _context_sizes(data: Dataset, wanted: Sequence[int]) -> tuple[list[int], list[str]]:
    """The numbers of views to try, and notes."""
    sizes = sorted(set(wanted or CONTEXT_SIZES))
    possible = [size for size in sizes if size <= len(data.train)]
    if possible == sizes:
        return sizes, []
    lack = f"{data.collection.root}: has {data.split}, too few for {sizes[len(possible)]} views"
    if wanted or not possible:
        raise InputError(f"{lack}; pass --views {len(data.train)} or fewer")
    return possible, [lack]


def _squares(data: Dataset, entries: Sequence[Entry], settings: ProtocolSettings) -> Capture:
    workers = settings.workers()
    capture, _ = load_capture(
        data.model, entries, _READ_SIDE, workers=workers, max_pixels=settings.max_pixels
    )
    return replace(capture, views=tuple(workers.map(square, capture.views)))


def _method(weights: "Weights | None", settings: ProtocolSettings) -> _Method:
    if weights is None or settings.method != "feedforward" or settings.refine:
        return _by_fitting
    from ..core.feedforward.memory import check_memory
    from ..core.feedforward.protocol import right_half

    device, drawing_device = network_device(settings.device)[0], choose_backend(settings.device)[0]
    name = f"feedforward on the {device}, {settings.test_poses} test poses; a scene for each left half"

    def by_network(context: Capture, test: Sequence[View], settings: ProtocolSettings) -> Iterator[_Answer]:
        check_memory(weights, len(context.views) + 2, device)
        network = weights.load(device)
        for view in test:
            yield _Answer(
                *right_half(network, context.views, view, settings.test_poses, drawing_device), name
            )

    return by_network


def _by_fitting(context: Capture, test: Sequence[View], settings: ProtocolSettings) -> Iterator[_Answer]:
    context = with_own_points(context, settings.workers())
    look = "a scene for each left half" if settings.per_reference else "each look from the left half"
    given = {name: getattr(settings, name) for name in _NAMED}
    options = "".join(f", {name} {value}" for name, value in given.items() if value is not None)
    shared = None if settings.per_reference else _reconstruct(context, None, settings)
    for left, right in map(halves, test):
        built = shared or _reconstruct(context, left, settings)
        scene, splats = built.scene, built.scene.splats
        if shared and (left.valid is None or left.valid.any()):
            splats = transfer_look(
                scene,
                Thumbnail(left.rgb, left.valid),
                list(scene.cameras.values()),
                taken_by=Viewpoint(built.frame.carry(left.camera)),
                workers=settings.workers(),
            ).splats
        picture = draw(splats, built.frame.carry(right.camera)).rgb8()
        name = f"{built.method}, quality {settings.quality}{options}; {look}"
        yield _Answer(picture, built.seconds, name, built.notes)


def _reconstruct(context: Capture, reference: View | None, settings: ProtocolSettings) -> _Built:
    own = {"exclude", "masks", "report", "frames"}
    passed = settings.model_dump(include=set(ReconstructSettings.model_fields) - own)
    with tempfile.TemporaryDirectory() as scratch:
        photos, half = Path(scratch, "context"), Path(scratch, "half.png")
        names = write_workspace(photos, context)
        if reference:
            half.write_bytes(encode_view(reference))
        start = time.perf_counter()
        result = reconstruct_scene(
            photos, ref=half if reference else None, settings=ReconstructSettings(**passed)
        )
        seconds = time.perf_counter() - start
        scene, _ = read_scene(result.out)

    true = {
        name: view.camera for name, view in zip(names, context.views, strict=True) if name in scene.cameras
    }
    if len(true) < 2:
        raise Chroma3dError(
            f"the scene has a pose for only {len(true)} of its {len(names)} views; try more --views"
        )
    frame = Frame.between(list(true.values()), [scene.cameras[name] for name in true])
    notes = [f"{count(len(names) - len(true), 'view')} got no pose"] if len(true) < len(names) else []
    if not frame.is_same:
        notes.append(
            f"test cameras were carried into the scene's frame, whose cameras are {frame.misfit:.1f}° off"
        )
    return _Built(scene, frame, seconds, f"{result.method} on the {result.device}", tuple(notes))
