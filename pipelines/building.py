"""What the methods of `wild3r reconstruct` share: their settings, and what each hands back."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from ..core.collection.finding import Failure
from ..core.report.findings import Findings
from ..core.scene.store import Scene
from .settings import ReadSettings


class ReconstructSettings(ReadSettings):
    method: Literal["auto", "optimize", "feedforward"] = "auto"
    weights: str | Path | None = None  # the feed-forward network's: a file, or a Hugging Face id
    refine: bool = False  # fit the network's scene to the photos
    quality: Literal["draft", "standard", "high"] = "standard"
    gaussians: int | None = Field(default=None, ge=100)  # None: as `quality` says, like the next two
    resolution: int | None = Field(default=None, ge=32)
    steps: int | None = Field(default=None, ge=1)
    sh_degree: int | None = Field(default=None, ge=0, le=3)  # None: as far as the views support
    masks: Path | None = None
    frames: PositiveInt | None = None  # of a video; None: as many as its motion calls for
    report: Path | None = None  # an HTML file to write
    seed: NonNegativeInt = 0
    overwrite: bool = False

    def tell(self, text: str) -> None:
        """What the user may want to know before the wait, rather than after it."""
        if self.progress:
            print(text, file=sys.stderr)


@dataclass(frozen=True)
class Built:
    scene: Scene
    findings: Findings  # with the notes for the user
    failures: tuple[Failure, ...]
    transients: Mapping[str, np.ndarray] = field(default_factory=dict)  # [h, w] bool, by view
