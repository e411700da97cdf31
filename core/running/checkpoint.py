"""A fit's state in one safetensors file, whose metadata says whose state it is."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from ..errors import InputError
from ..output.atomic import remove_safetensors_leftovers
from ..output.tensors import write_tensors

_FORMAT, _VERSION = "chroma3d-checkpoint", "1"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    job: str  # stands for the input files and the settings

    def claim(self, overwrite: bool) -> None:
        """Refuse to go on if that would cost another job its progress."""
        remove_safetensors_leftovers(self.path.parent)
        if overwrite or not self.path.exists():
            return
        try:
            with safe_open(self.path, "pt") as file:
                stored = file.metadata() or {}
        except SafetensorError as error:
            raise InputError(f"{self.path}: damaged; pass --overwrite to start again") from error
        if not self._label().items() <= stored.items():
            raise InputError(
                f"{self.path}: is an unfinished fit of other photos or settings; "
                "repeat that command to finish it, or pass --overwrite to start again"
            )

    def load(self, views: str) -> dict[str, torch.Tensor] | None:
        """The state, if it is this job's and was fitted to these very `views` (a digest)."""
        try:
            with safe_open(self.path, "pt") as file:
                if file.metadata() != self._label() | {"views": views}:
                    return None
                return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError):
            return None

    def save(self, state: Mapping[str, torch.Tensor], views: str) -> None:
        write_tensors(self.path, state, self._label() | {"views": views})

    def discard(self) -> None:
        """Remove the state if it is this job's, whose scene is written."""
        with suppress(InputError):
            self.claim(overwrite=False)
            self.path.unlink(missing_ok=True)

    def _label(self) -> dict[str, str]:
        return {"format": _FORMAT, "version": _VERSION, "job": self.job}
