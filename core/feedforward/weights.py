"""Checkpoints in AnySplat's format: safetensors, with an optional config.json beside it.

Those that `wild3r train` writes have the same tensors, and hold their settings in the file's header.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import InputError
from ..network.weights import locate_weights
from ..output.tensors import write_tensors
from ..wording import first_few
from .architecture import PRESETS, Architecture, Splatting
from .model import Network

PREFIX, TEACHER_PREFIX = "encoder.", "encoder.distill_"
CONFIG = "config.json"
HEADER_KEY, VERSION = "chroma3d-feedforward", 1
WHERE_TO_GET = (
    "none ship with chroma3d. AnySplat's (--weights lhjiang/anysplat, about 3 GB) are marked MIT, but are "
    "fine-tuned from VGGT-1B, which is for non-commercial use only"
)


@dataclass(frozen=True)
class Checkpoint:
    """A file whose tensors have the right names and shapes. None of them has been read yet."""

    path: Path
    sizes: Architecture
    splatting: Splatting

    def skeleton(self) -> Network:
        """The network with no memory behind its weights."""
        with torch.device("meta"):
            return Network(self.sizes, self.splatting)

    def load(self, device: torch.device | str = "cpu") -> Network:
        """Frozen, in float32."""
        network = self.skeleton()
        network.load_state_dict(
            {name: self._read(name, device) for name in network.state_dict()}, assign=True
        )
        return network.requires_grad_(False)

    def _read(self, name: str, device: torch.device | str) -> Tensor:
        # Opened anew for each tensor: the pages of a mapped file stay in memory until it is closed.
        with _opened(self.path) as file:
            tensor = file.get_tensor(PREFIX + name).to(device, torch.float32, copy=True)
        if not tensor.sum().isfinite():
            raise InputError(f"{self.path}: {PREFIX}{name} is not finite; damaged, or its training diverged")
        return tensor


def open_checkpoint(source: str | Path) -> Checkpoint:
    """From a file, or a Hugging Face model's id. Takes no time once the file is here."""
    path = locate_weights(str(source))
    with _opened(path) as file:
        header = (file.metadata() or {}).get(HEADER_KEY)
        names = [name for name in file.keys() if not name.startswith(TEACHER_PREFIX)]  # noqa: SIM118
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    if header is None and path != Path(source):
        _download_config(str(source))
    settings = _read_config(path.with_name(CONFIG)) if header is None else _read_header(path, header)
    checkpoint = Checkpoint(path, *settings)
    wanted = {PREFIX + name: tuple(value.shape) for name, value in checkpoint.skeleton().state_dict().items()}
    if not wanted.keys() & shapes.keys():
        raise InputError(f"{path}: holds another model, not weights in AnySplat's format")
    for fault, names in {
        "lacks": [name for name in wanted if name not in shapes],
        "has unknown tensors:": [name for name in shapes if name not in wanted],
        "has the wrong shape for": [name for name in wanted if shapes.get(name) != wanted[name]],
    }.items():
        if names:
            raise InputError(f"{path}: {fault} {first_few(names)}")
    return checkpoint


def save_weights(
    path: Path, tensors: Mapping[str, Tensor], sizes: Architecture, splatting: Splatting
) -> None:
    """`tensors` are a network's `state_dict()`."""
    header = {"version": VERSION, "architecture": asdict(sizes), "splatting": asdict(splatting)}
    stored = {PREFIX + name: tensor for name, tensor in tensors.items()}
    write_tensors(path, stored, {HEADER_KEY: json.dumps(header)})


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise InputError(f"{path}: damaged, or not a safetensors file ({error})") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error})") from error


def _read_header(path: Path, text: str) -> tuple[Architecture, Splatting]:
    try:
        header = json.loads(text)
        if header["version"] != VERSION:
            raise InputError(f"{path}: has version {header['version']}, and this wild3r reads only {VERSION}")
        return _validated(header["architecture"], header["splatting"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: damaged (its header describes no network)") from error


def _download_config(hub_id: str) -> None:
    """It lands beside the weights, if the model has one."""
    import huggingface_hub as hub

    try:
        with suppress(hub.errors.EntryNotFoundError):
            hub.hf_hub_download(hub_id, CONFIG)
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        raise InputError(f"{hub_id}: the Hub gave no {CONFIG} ({type(error).__name__})") from error


def _read_config(path: Path) -> tuple[Architecture, Splatting]:
    """Whatever it leaves out is as AnySplat was trained."""
    sizes, usual = PRESETS["full"]
    if not path.exists():
        return sizes, usual
    try:
        config = json.loads(path.read_bytes())
        encoder, decoder = config["encoder_cfg"], config.get("decoder_cfg", {})
        degree = encoder.get("gaussian_adapter", {}).get("sh_degree", sizes.sh_degree)
        fuses = TypeAdapter(bool).validate_python(encoder.get("voxelize", True))
        splatting = Splatting(
            voxel_size=encoder.get("voxel_size", usual.voxel_size) if fuses else None,
            drop_unsure=encoder.get("render_conf", usual.drop_unsure),
            fade_unsure=encoder.get("opacity_conf", usual.fade_unsure),
            unsure_share=encoder.get("conf_threshold", usual.unsure_share),
            drop_faint=encoder.get("gs_prune", usual.drop_faint),
            opacity_bend=encoder.get("opacity_mapping", {}).get("final", usual.opacity_bend),
            background=decoder.get("background_color", usual.background),
        )
        return _validated(asdict(replace(sizes, sh_degree=degree)), asdict(splatting))
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{path}: {fault['input']!r} is unusable ({fault['msg']})") from error
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path}: is not AnySplat's settings, with an encoder_cfg and a decoder_cfg"
        ) from error


def _validated(sizes: Any, splatting: Any) -> tuple[Architecture, Splatting]:
    return TypeAdapter(tuple[Architecture, Splatting]).validate_python((sizes, splatting))
