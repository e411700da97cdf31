"""The report of `wild3r reconstruct`."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pycolmap

from ..collection.finding import Collection, Entry
from ..errors import InputError
from ..photos.orientation import upright
from ..photos.reading import read_header, read_photo
from ..photos.thumbnail import Thumbnail, read_thumbnail
from ..poses.undistortion import Undistortion
from ..render.drawing import draw
from ..resources import MAX_PHOTOS_IN_FLIGHT, MemoryBudget, working_memory
from ..scene.store import MASKS, read_scene
from ..workers import Workers
from .findings import Findings, Lens
from .overhead import HEIGHT, WIDTH, draw_overhead
from .page import render_page
from .pictures import Picture, allowances, embed, in_srgb, side_for
from .reference import describe_reference

_HIGHLIGHT = np.array([255, 120, 40], np.float32)


@dataclass(frozen=True)
class _Card:
    number: int  # the views come first, in the scene's order
    name: str
    reason: str | None  # why it was left out
    ignored: float | None  # the share of its pixels that were taken for passers-by
    pictures: list[Picture]  # the photo; for a view also its render, and its mask if there is one


def scene_page(
    folder: Path,
    collection: Collection,
    reference: Path,
    findings: Findings,
    workers: Workers,
    max_pixels: int,
) -> bytes:
    scene, notes = read_scene(folder)
    entries = {entry.name: entry for entry in collection.photos}
    number_of = {name: number for number, name in enumerate([*scene.cameras, *scene.left_out])}
    lenses = dict(zip(scene.cameras, findings.lenses, strict=False))
    names = [*scene.left_out, *scene.cameras]
    shares = dict(zip(names, allowances(len(names), 3), strict=True))
    budget = MemoryBudget()

    def read(name: str) -> Thumbnail | None:
        entry = entries.get(name, Entry(name, reference))  # a reference from elsewhere may be a view
        if not shares[name]:
            return None
        with suppress(InputError), budget.reserve(working_memory(read_header(entry.path, max_pixels))):
            return read_thumbnail(entry.path, side_for(shares[name]), None, max_pixels)
        return None

    def card(name: str, photo: Thumbnail | None) -> _Card:
        mask = folder / MASKS / f"{name}.png"
        ignored = read_photo(mask).rgb[..., 0] == 0 if name in scene.cameras and mask.exists() else None
        pictures = []
        if photo:
            shown = [_undistorted(in_srgb(photo.rgb, photo.icc_profile), lenses.get(name))]
            if camera := scene.cameras.get(name):
                rendered = draw(scene.splats, camera.resized(*photo.rgb.shape[1::-1]))
                shown.append(in_srgb(rendered.rgb8(scene.background), scene.icc_profile))
            shown += [] if ignored is None else [_marked(shown[0], ignored)]
            pictures = embed([upright(rgb, photo.orientation) for rgb in shown], shares[name])
        share = None if ignored is None else float(ignored.mean())
        return _Card(number_of[name], name, scene.left_out.get(name), share, pictures)

    photos = workers.at_most(MAX_PHOTOS_IN_FLIGHT).map(read, names, "Reporting")
    cards = [card(name, photo) for name, photo in zip(names, photos, strict=True)]
    return render_page(
        "reconstruct.html",
        title=collection.root.resolve().name,
        settings=scene.settings,
        release=scene.settings["chroma3d"],
        gaussians=len(scene.splats),
        reference=describe_reference(
            scene.reference or reference.name, reference, findings.ranking, max_pixels
        ),
        views=list(scene.cameras),
        cards=cards,
        overhead=draw_overhead(scene.splats, list(scene.cameras.values()), scene.up),
        map_size=(WIDTH, HEIGHT),
        seconds=findings.seconds,
        number_of=number_of,
        notes=[*findings.notes, *notes],
    )


def _undistorted(rgb: np.ndarray, lens: Lens | None) -> np.ndarray:
    """As the fit saw it, so that it lines up with its render and its mask."""
    if lens is None:
        return rgb
    height, width, _ = rgb.shape
    straight, covered = Undistortion.of(pycolmap.Camera(**lens.model_dump()), width, height).apply(rgb, None)
    return straight if covered is None else straight * covered[..., None]


def _marked(rgb: np.ndarray, ignored: np.ndarray) -> np.ndarray:
    """The photo in dim grey, with what the fit ignored in orange."""
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)[..., None] / np.float32(255)
    share = cv2.resize(ignored.astype(np.float32), rgb.shape[1::-1])[..., None]
    return ((1 - share) * (25 + 110 * grey) + share * _HIGHLIGHT * (0.6 + 0.4 * grey)).astype(np.uint8)
