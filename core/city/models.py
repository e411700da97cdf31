"""The user's glTF models, sorted into kinds and brought to life size."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..errors import InputError
from ..extras import require
from .shapes import Model, Paint, Patch, Random, Texture, linear, pick

Kind = Literal["buildings", "people", "vehicles", "trees", "props"]
MODEL_SUFFIXES = (".glb", ".gltf")

_WORDS: dict[Kind, str] = {
    "buildings": "building house tower station shop",
    "people": "people person pedestrian man woman male female",
    "vehicles": "vehicle car truck firetruck van bus taxi sedan hatchback suv ambulance tractor",
    "trees": "tree palm",
    "props": "prop bench bin hydrant bollard",
}
_HEIGHTS: dict[Kind, tuple[float, float]] = {
    "people": (1.6, 1.85),
    "vehicles": (1.6, 2.2),
    "trees": (5, 8),
    "props": (0.8, 1),
}
_WIDEST = 6  # metres, for all but buildings
_TALLEST = 40
_TEXTURE_SIZE = 1024


def kind_of(name: str) -> Kind:
    """By the first part of a relative path that has a telling word."""
    for part in name.split("/"):
        words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", part)}
        for kind, telling in _WORDS.items():
            if any(words & {word, f"{word}s"} for word in telling.split()):
                return kind
    return "buildings"


class Library:
    def __init__(self, folder: Path | None = None, names: Sequence[str] = ()) -> None:
        self._files: dict[Kind, list[_File]] = {kind: [] for kind in _WORDS}
        for name in names:
            assert folder is not None
            self._files[kind_of(name)].append(_File(folder / name))

    def has(self, kind: Kind) -> bool:
        return bool(self._files[kind])

    def on_plot(self, random: Random, width: float, depth: float) -> Model:
        """A building, scaled evenly to fit a plot, with its front at z = 0."""
        source = pick(random, self._files["buildings"]).model
        extent = np.ptp(source.bounds(), axis=0)
        scale = 1 / (extent / (width - 0.6, _TALLEST, depth)).max()
        (model := Model()).add(source, (0, 0, -scale * extent[2] / 2), scale=scale)
        return model

    def standing(self, random: Random, kind: Kind) -> Model | None:
        """None half of the time, and always if there is no such model: then we draw our own."""
        if not self.has(kind) or random.random() < 0.5:
            return None
        source = pick(random, self._files[kind]).model
        extent = np.ptp(source.bounds(), axis=0)
        scale = 1 / (extent / (_WIDEST, random.uniform(*_HEIGHTS[kind]), _WIDEST)).max()
        (model := Model()).add(source, scale=scale)
        return model


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def model(self) -> Model:
        return read_model(self.path)


def read_model(path: Path) -> Model:
    """The triangles with their base colours, centred, and standing on y = 0."""
    trimesh, loose = require("trimesh", "city"), Model()
    try:
        meshes = trimesh.load_scene(path).dump()
        loose.patches = [_patch(mesh) for mesh in meshes if len(getattr(mesh, "faces", ()))]
    except Exception as error:  # trimesh raises whatever its parser runs into
        raise InputError(f"{path}: not a readable glTF model ({error!r})") from error
    if (
        not loose.patches
        or not np.isfinite(bounds := loose.bounds()).all()
        or not np.ptp(bounds, axis=0).any()
    ):
        raise InputError(f"{path}: has no triangles that can be read; save it without Draco compression")
    (model := Model()).add(loose, -np.array([bounds[:, 0].mean(), bounds[0, 1], bounds[:, 2].mean()]))
    return model


def _patch(mesh: Any) -> Patch:
    triangles, visual = np.asarray(mesh.triangles), mesh.visual
    if visual.kind != "texture":
        return Patch(triangles, Paint(0.85 * visual.face_colors[:, :3] / 255))
    factor, image = visual.material.baseColorFactor, visual.material.baseColorTexture
    colour = 0.85 * (np.ones(3) if factor is None else factor[:3] / 255)  # nothing real is pure white
    if image is None or visual.uv is None:
        tints = visual.vertex_attributes.get("color")
        if tints is not None:
            full = np.iinfo(tints.dtype).max if tints.dtype.kind == "u" else 1
            colour = colour * np.asarray(tints)[mesh.faces, :3].mean(1) / full
        return Patch(triangles, Paint(colour))
    image = image.convert("RGB")
    image.thumbnail((_TEXTURE_SIZE, _TEXTURE_SIZE))
    pixels = linear(np.arange(256) / 255)[np.asarray(image.resize(np.maximum(image.size, 2).tolist()))]
    uv = visual.uv[mesh.faces] * (1, -1) + (0, 1)  # trimesh counts from the bottom
    return Patch(triangles, Texture(pixels * colour.astype(np.float32)), uv)
