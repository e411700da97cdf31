"""A scene's `manifest.json`, which docs/scene-format.md describes."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field, FiniteFloat, PositiveInt

from ...kernels.rasterize.inputs import Camera
from ..manifests import AnyText, read_versioned

_Focal = Annotated[FiniteFloat, Field(gt=0)]
_Triple = tuple[FiniteFloat, FiniteFloat, FiniteFloat]
_Row = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]


class ViewRecord(BaseModel):
    name: AnyText
    width: PositiveInt
    height: PositiveInt
    fx: _Focal
    fy: _Focal
    cx: FiniteFloat
    cy: FiniteFloat
    world_to_camera: tuple[_Row, _Row, _Row]

    @classmethod
    def of(cls, name: str, camera: Camera) -> "ViewRecord":
        pose = camera.world_to_camera[:3].tolist()
        return cls.model_validate(vars(camera) | {"name": name, "world_to_camera": pose})

    def camera(self) -> Camera:
        pose = torch.tensor([*self.world_to_camera, (0, 0, 0, 1)], dtype=torch.float32)
        return Camera(pose, self.fx, self.fy, self.cx, self.cy, self.width, self.height)


class Reference(BaseModel):
    name: AnyText
    view: AnyText | None  # None if it gave only its colours


class LeftOut(BaseModel):
    name: AnyText
    reason: AnyText


class Manifest(BaseModel):
    format: str = "chroma3d-scene"
    version: Literal[1] = 1
    gaussians: int
    means_sha256: str
    looks_sha256: str
    shift: _Triple
    up: _Triple | None = None
    background: _Triple = (0.0, 0.0, 0.0)
    reference: Reference | None
    settings: dict[str, Any]
    left_out: list[LeftOut]
    views: list[ViewRecord]
    icc_profile: str | None

    def encode(self) -> bytes:
        return json.dumps(self.model_dump(exclude=None if self.up else {"up"}), indent=1).encode() + b"\n"


def read_manifest(path: Path) -> Manifest:
    return read_versioned(path, Manifest, "the manifest of a wild3r scene")
