"""A scene's `manifest.json`, which docs/scene-format.md describes."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field, FiniteFloat, PlainValidator, PositiveInt, ValidationError

from ...kernels.rasterize.inputs import Camera
from ..errors import InputError

FORMAT, VERSION = "chroma3d-scene", 1


def _any_text(value: object) -> str:
    """File names need not be valid Unicode, which pydantic's own `str` demands."""
    if not isinstance(value, str):
        raise ValueError("should be text")
    return value


_Text = Annotated[str, PlainValidator(_any_text)]
_Focal = Annotated[FiniteFloat, Field(gt=0)]
_Triple = tuple[FiniteFloat, FiniteFloat, FiniteFloat]
_Row = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]


class ViewRecord(BaseModel):
    name: _Text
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
    name: _Text
    view: _Text | None  # None if it gave only its colours


class LeftOut(BaseModel):
    name: _Text
    reason: _Text


class Manifest(BaseModel):
    format: str = FORMAT
    version: Literal[1] = 1
    gaussians: int
    means_sha256: str
    looks_sha256: str
    shift: _Triple
    background: _Triple = (0.0, 0.0, 0.0)
    reference: Reference | None
    settings: dict[str, Any]
    left_out: list[LeftOut]
    views: list[ViewRecord]
    icc_profile: str | None

    def encode(self) -> bytes:
        return json.dumps(self.model_dump(), indent=1).encode() + b"\n"


def read_manifest(path: Path) -> Manifest:
    try:
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            raise InputError(f"{path}: not the manifest of a wild3r scene")
        if isinstance(version := fields.get("version"), int) and version > VERSION:
            raise InputError(
                f"{path}: has version {version}, but this chroma3d reads up to {VERSION}; upgrade it"
            )
        return Manifest.model_validate(fields)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: damaged ({'.'.join(map(str, first['loc']))}: {first['msg']})") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: damaged ({error})") from error
