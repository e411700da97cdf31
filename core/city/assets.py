"""The folders of HDRIs and glTF models that a user may bring."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..collection.walking import list_files
from ..errors import InputError
from .models import MODEL_SUFFIXES, Library, read_model
from .shapes import Random
from .skies import HDRI_SUFFIXES, Light, captured_light, procedural_lights
from .tracer import read_hdri


@dataclass(frozen=True)
class AssetFolder:
    folder: Path
    names: tuple[str, ...]

    @classmethod
    def find(cls, folder: Path, suffixes: Sequence[str]) -> "AssetFolder":
        if not folder.is_dir():
            raise InputError(f"{folder}: no such folder")
        names = tuple(name for name in list_files(folder) if Path(name).suffix.lower() in suffixes)
        if not names:
            raise InputError(f"{folder}: holds no {' or '.join(suffixes)} file")
        return cls(folder, names)

    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.names]

    def fingerprint(self) -> str:
        """The same wherever the folder lies, so that shards on other machines can be told to agree."""
        digest = hashlib.sha256(ascii(self.names).encode())
        for path in self.paths():
            with path.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()


@dataclass(frozen=True)
class Assets:
    hdris: AssetFolder | None = None
    models: AssetFolder | None = None

    @classmethod
    def find(cls, hdris: Path | None, models: Path | None) -> "Assets":
        return cls(
            AssetFolder.find(hdris, HDRI_SUFFIXES) if hdris else None,
            AssetFolder.find(models, MODEL_SUFFIXES) if models else None,
        )

    def check(self) -> None:
        """Read every file, so that a bad one stops the job now and not hours into it."""
        for folder, read in ((self.hdris, read_hdri), (self.models, read_model)):
            for path in folder.paths() if folder else ():
                read(path)

    def library(self) -> Library:
        return Library(self.models.folder, self.models.names) if self.models else Library()

    def lights(self, random: Random, count: int, height: int) -> list[Light]:
        """No HDRI comes again before all have come."""
        if not self.hdris:
            return procedural_lights(random, count, height)
        order = random.permutation(len(self.hdris.names))
        names = [self.hdris.names[order[number % len(order)]] for number in range(count)]
        return [captured_light(random, name, read_hdri(self.hdris.folder / name), height) for name in names]
