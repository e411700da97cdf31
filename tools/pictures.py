"""Remake the README's pictures from the demo's: `make demo && .venv/bin/python tools/pictures.py`."""

from pathlib import Path

from PIL import Image

_WIDTH = 1200

if __name__ == "__main__":
    for name in ("before-after", "scene"):
        with Image.open(Path("demo", f"{name}.png")) as picture:
            picture.thumbnail((_WIDTH, picture.height), Image.Resampling.LANCZOS)
            picture.save(Path("docs/pictures", f"{name}.webp"), quality=78, method=6)
