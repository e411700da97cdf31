"""Arguments and options that are spelt the same in every command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

Photos = Annotated[
    Path,
    Argument(metavar="PHOTOS", help="A folder of photos, a COLMAP workspace or a video.", show_default=False),
]
Masks = Annotated[
    Path | None,
    Option("--masks", metavar="DIR", help="Masks named as in COLMAP (a.jpg.png). Black pixels are ignored."),
]
Exclude = Annotated[
    list[str] | None,
    Option("--exclude", metavar="GLOB", help="Leave out the photos or subfolders that match. Repeatable."),
]
Frames = Annotated[
    int | None,
    Option("--frames", metavar="N", min=1, help="How many to take from a video. By default, by its motion."),
]
Report = Annotated[
    Path | None,
    Option("--report", metavar="FILE", help="Also write an HTML page that shows the result."),
]
MaxPixels = Annotated[int, Option("--max-pixels", metavar="N", min=1, help="Refuse larger photos.")]

Format = Annotated[
    Literal["jpeg", "png", "tiff", "webp"] | None,
    Option(
        "--format",
        metavar="FORMAT",
        case_sensitive=False,
        help="Convert to jpeg, png, tiff or webp. By default only HEIC is converted, to JPEG.",
    ),
]
Quality = Annotated[
    int,
    Option("--quality", metavar="N", min=1, max=100, help="Of JPEG and lossy WebP."),
]
Overwrite = Annotated[
    bool,
    Option("--overwrite", help="Replace earlier results. Other files are never touched."),
]

Threads = Annotated[
    int | None,
    Option("--threads", metavar="N", min=1, help="By default, one per available core."),
]
Seed = Annotated[
    int,
    Option("--seed", metavar="N", min=0, help="The same seed gives the same result."),
]
DeviceOption = Annotated[
    Literal["auto", "cpu", "cuda"],
    Option("--device", metavar="DEVICE", help="auto, cpu or cuda."),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[
    bool,
    Option("--quiet", "-q", help="No progress, notes or summary. Errors still show."),
]
