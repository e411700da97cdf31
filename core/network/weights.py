"""Weights files: safetensors, with a version, the architecture and a checksum in the header."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter

from ..errors import InputError
from ..output.atomic import write_atomically
from .architecture import Architecture
from .transformer import weight_shapes

if TYPE_CHECKING:
    from .model import Harmonizer

SHIPPED = Path(__file__).with_name("small.safetensors")
HUB_FILENAME = "model.safetensors"
HEADER_KEY, VERSION = "chroma3d-network", 1


@dataclass(frozen=True)
class Weights:
    architecture: Architecture
    arrays: Mapping[str, np.ndarray]  # float32
    sha256: str

    def module(self) -> "Harmonizer":
        """Imports torch, which takes seconds."""
        import torch

        from .model import Harmonizer

        with torch.device("meta"):
            model = Harmonizer(self.architecture)
        model.load_state_dict({name: torch.tensor(a) for name, a in self.arrays.items()}, assign=True)
        return model


def save_network(path: Path, model: "Harmonizer") -> None:
    """In half precision, which moves no score by 0.01 dB. Checkpoints are what resumes exactly."""
    arrays = {name: value.detach().half().cpu().numpy() for name, value in model.named_parameters()}
    header = {"version": VERSION, "architecture": asdict(model.architecture), "sha256": _checksum(arrays)}
    write_atomically(path, safetensors.numpy.save(arrays, {HEADER_KEY: json.dumps(header)}))


def load_network(source: str | Path | None = None) -> "Harmonizer":
    return read_weights(source).module()


def read_weights(source: str | Path | None = None) -> Weights:
    """From a file, a Hugging Face model's id, or by default the package."""
    path = SHIPPED if source is None else locate_weights(str(source))
    try:
        with safetensors.safe_open(path, "numpy") as file:
            architecture, sha256 = _read_header(path, file.metadata() or {})
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (safetensors.SafetensorError, TypeError) as error:
        raise InputError(f"{path}: damaged, or not a safetensors file ({error})") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error})") from error
    if _checksum(arrays) != sha256:
        raise InputError(f"{path}: damaged (its weights do not match their checksum)")
    if {name: array.shape for name, array in arrays.items()} != weight_shapes(architecture):
        raise InputError(f"{path}: its weights do not fit the architecture that it names")
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise InputError(f"{path}: some weights are not finite; the training that made them diverged")
    return Weights(architecture, {name: a.astype(np.float32) for name, a in arrays.items()}, sha256)


def _read_header(path: Path, metadata: Mapping[str, str]) -> tuple[Architecture, str]:
    if HEADER_KEY not in metadata:
        raise InputError(f"{path}: holds another model, not weights that `chroma train` wrote")
    try:
        header = json.loads(metadata[HEADER_KEY])
        if header["version"] != VERSION:
            raise InputError(f"{path}: has version {header['version']}, and this chroma reads only {VERSION}")
        return TypeAdapter(Architecture).validate_python(header["architecture"]), header["sha256"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: damaged (its header describes no network)") from error


def locate_weights(source: str) -> Path:
    """A file as it is, or a Hugging Face model's file, downloaded on first use."""
    path = Path(source)
    if path.is_dir():
        raise InputError(f"{path}: is a folder; name the .safetensors file")
    if path.exists():
        return path
    if (
        path.suffix == ".safetensors"
        or path.parent.is_dir()
        or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)
    ):
        raise InputError(f"{path}: no such file")
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(source, HUB_FILENAME))
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"{source}: no such file, and the Hub gave no {HUB_FILENAME} ({cause})") from error


def _checksum(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()
