"""Settings that several commands share. Each field is the command-line option of the same name."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from ..core.photos.formats import DEFAULT_MAX_PIXELS, DEFAULT_QUALITY
from ..core.resources import available_cores
from ..core.workers import Workers


class ReadSettings(BaseModel):
    """For every command that reads a collection of photos."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    exclude: tuple[str, ...] = ()
    max_pixels: PositiveInt = DEFAULT_MAX_PIXELS
    threads: PositiveInt | None = None  # None: every core that this process may use
    device: Literal["auto", "cpu", "cuda"] = "auto"
    progress: bool = False  # on stderr

    def workers(self) -> Workers:
        return Workers(self.threads or available_cores(), self.progress)


class WriteSettings(ReadSettings):
    """For every command that writes a changed copy of each photo."""

    format: Literal["jpeg", "png", "tiff", "webp"] | None = None  # None: each photo's own
    quality: int = Field(default=DEFAULT_QUALITY, ge=1, le=100)
    overwrite: bool = False

    def lossless(self) -> bool:
        """Whether a video's frames must come with all their bits."""
        return self.format in ("png", "tiff")
