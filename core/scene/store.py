"""Writing a SCENE folder, and reading one or a lone PLY. docs/scene-format.md describes the files."""

import base64
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from ...kernels.rasterize.inputs import Camera, Splats
from ..errors import InputError
from ..output.folder import Output
from ..photos.formats import PhotoFormat
from ..photos.photo import Photo
from ..photos.writing import encode_photo
from ..wording import count
from .manifest import LeftOut, Manifest, Reference, ViewRecord, read_manifest
from .ply import read_ply, seems_activated, usable, write_ply
from .remarks import ZERO, Remarks, Triple

PLY, MANIFEST, LOOKS = "scene.ply", "manifest.json", "looks.safetensors"
SPARSE, MASKS = "sparse/0", "masks"


@dataclass(frozen=True)
class Scene:
    """A lone PLY is a scene with no features and no views."""

    splats: Splats  # in the reference's look
    features: torch.Tensor  # [G, K]
    looks: torch.Tensor  # [V, 4 + K, 3], in the order of `cameras`; [0, 4, 3] if they are not known
    cameras: Mapping[str, Camera] = field(default_factory=dict)  # by the photos' names
    reference: str | None = None  # a key of `cameras` if the reference is a view; otherwise its file's name
    shift: Triple = ZERO
    settings: Mapping[str, Any] = field(default_factory=dict)  # anything that JSON can hold
    left_out: Mapping[str, str] = field(default_factory=dict)  # photos' names, to the reasons
    icc_profile: bytes | None = None  # the reference's
    up: np.ndarray | None = None  # [3], of length 1; None if only the cameras tell
    background: Triple = ZERO  # what it is meant to be drawn over
    home: Camera | None = None  # the view that a lone PLY records
    z_up: bool = False  # for guessing views of a PLY that has none

    @classmethod
    def of_splats(cls, splats: Splats, shift: Triple = ZERO) -> "Scene":
        return cls(splats, torch.zeros(len(splats), 0), torch.zeros(0, 4, 3), shift=shift)

    def remarks(self) -> Remarks:
        first = next(iter(self.cameras.values()), self.home)
        return Remarks(self.shift, self.up, self.background, self.cameras.get(self.reference or "", first))


def write_scene(scene: Scene, output: Output, transients: Mapping[str, np.ndarray] | None = None) -> None:
    """`transients` holds an [h, w] bool array per view, True on what the fit ignored.

    The manifest comes last, so a folder that has one is whole.
    """
    from .sparse import encode_sparse  # pycolmap is slow to import, and reading does without

    splats = scene.splats.map(lambda tensor: tensor.detach().cpu())
    with output.stage(output.folder / PLY) as staged:
        write_ply(staged, splats, scene.remarks())
    for name, content in encode_sparse(scene.cameras, splats).items():
        output.write(output.folder / SPARSE / name, content)
    for name, ignored in (transients or {}).items():
        mask = np.where(ignored[..., None], 0, [255, 255, 255]).astype(np.uint8)
        output.write(
            output.folder / MASKS / f"{name}.png", encode_photo(Photo(mask, grey=True), PhotoFormat.PNG)
        )
    tensors = {"features": scene.features, "looks": scene.looks}
    looks = safetensors.torch.save({key: value.detach().cpu().contiguous() for key, value in tensors.items()})
    output.write(output.folder / LOOKS, looks)

    reference_view = scene.reference if scene.reference in scene.cameras else None
    manifest = Manifest(
        gaussians=len(splats),
        means_sha256=_digest_of_means(splats),
        looks_sha256=hashlib.sha256(looks).hexdigest(),
        shift=scene.shift,
        up=None if scene.up is None else scene.up.tolist(),
        background=scene.background,
        reference=Reference(name=scene.reference, view=reference_view) if scene.reference else None,
        settings=dict(scene.settings),
        left_out=[LeftOut(name=name, reason=reason) for name, reason in scene.left_out.items()],
        views=[ViewRecord.of(name, camera) for name, camera in scene.cameras.items()],
        icc_profile=base64.b64encode(scene.icc_profile).decode() if scene.icc_profile else None,
    )
    output.write(output.folder / MANIFEST, manifest.encode())


def read_scene(path: Path) -> tuple[Scene, list[str]]:
    """A SCENE folder or a lone PLY, and notes for the user. Gaussians that hold NaNs are dropped."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    ply = path / PLY if path.is_dir() else path
    if not ply.exists():
        raise InputError(
            f"{path}: holds no {PLY}; name a folder that `wild3r reconstruct` wrote, or a PLY file"
        )
    manifest = read_manifest(path / MANIFEST) if path.is_dir() and (path / MANIFEST).exists() else None
    splats, told = read_ply(ply)
    scene = Scene.of_splats(splats, told.shift)
    scene = replace(scene, up=told.up, background=told.background, home=told.view, z_up=told.z_up)
    notes: list[str] = []
    if manifest:
        scene, notes = _with_manifest(scene, manifest, path)
    elif path.is_dir():
        notes.append(f"{path}: has no {MANIFEST}, so only {PLY} is used")

    kept = usable(scene.splats)
    if not kept.any():
        raise InputError(
            f"{ply}: holds no Gaussians" + (" whose values are all numbers" if len(kept) else "")
        )
    if not kept.all():
        notes.append(f"{ply}: left out {count(int((~kept).sum()), 'Gaussian')} with NaN or infinite values")
        scene = replace(
            scene, splats=scene.splats.map(lambda rows: rows[kept]), features=scene.features[kept]
        )
    if seems_activated(scene.splats):
        notes.append(
            f"{ply}: seems to hold plain opacities and scales, but the format has logits and logarithms"
        )
    return scene, notes


def _with_manifest(alone: Scene, manifest: Manifest, folder: Path) -> tuple[Scene, list[str]]:
    try:
        icc_profile = base64.b64decode(manifest.icc_profile or "", validate=True) or None
    except ValueError as error:
        raise InputError(f"{folder / MANIFEST}: damaged (icc_profile: {error})") from error
    scene = replace(
        alone,
        cameras={view.name: view.camera() for view in manifest.views},
        reference=manifest.reference.name if manifest.reference else None,
        shift=manifest.shift,
        up=None if manifest.up is None else np.array(manifest.up),
        background=manifest.background,
        settings=manifest.settings,
        left_out={photo.name: photo.reason for photo in manifest.left_out},
        icc_profile=icc_profile,
    )
    if _digest_of_means(scene.splats) != manifest.means_sha256:
        change = f"{count(len(scene.splats), 'Gaussian')}, of {manifest.gaussians:,}"
        return scene, [f"{folder / PLY}: was edited ({change}), so {LOOKS} no longer fits it and is not used"]
    if not (folder / LOOKS).exists():
        return scene, [f"{folder}: has no {LOOKS}, so a new look is only as good as for a lone PLY"]
    features, looks = _read_looks(folder / LOOKS, manifest)
    return replace(scene, features=features, looks=looks), []


def _read_looks(path: Path, manifest: Manifest) -> tuple[torch.Tensor, torch.Tensor]:
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != manifest.looks_sha256:
        raise InputError(f"{path}: damaged, or from another run than {MANIFEST}")
    tensors = safetensors.torch.load(content)
    return tensors["features"], tensors["looks"]


def _digest_of_means(splats: Splats) -> str:
    """Says which Gaussians there are, and in what order, however their file was saved."""
    return hashlib.sha256(splats.means.numpy().astype("<f4").tobytes()).hexdigest()
