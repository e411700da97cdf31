"""Harmonize ever longer rows of overlapping views whose right colours are known: time, memory and drift.

    python benchmarks/scale.py FOLDER [--counts 300 3000]

The views are cut from FOLDER's photos, laid side by side; 3,000 views take 215 photos. The first view is the
reference, and each other one has its own exposure, white balance, colour matrix and gamma.
"""

import argparse
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import lru_cache
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from chroma3d.core.collection.finding import find_photos
from end_to_end import time_chroma
from PIL import Image

WIDTH, HEIGHT, STEP, TILE = 512, 384, 50, 700


def true_views(folder: Path, count: int) -> Iterator[np.ndarray]:
    """[HEIGHT, WIDTH, 3] uint8, each STEP pixels on from the last."""
    paths, rng = [entry.path for entry in find_photos(folder).photos], np.random.default_rng(0)
    if len(paths) * TILE < count * STEP + 2 * TILE:
        raise SystemExit(f"{folder}: {len(paths)} photos are too few for {count} views")

    @lru_cache(2)
    def tile(index: int) -> np.ndarray:
        return np.asarray(Image.open(paths[index]).convert("RGB").resize((TILE, TILE)))

    for view in range(count):
        (index, left), top = divmod(view * STEP, TILE), rng.integers(100, 216)
        yield np.hstack([tile(index), tile(index + 1)])[top : top + HEIGHT, left : left + WIDTH]


def write_views(folder: Path, count: int, photos: Path) -> None:
    import torch
    from chroma3d.core.isp.full_size import simulate_full_size
    from chroma3d.core.isp.parameters import IspParameters
    from chroma3d.core.isp.presets import Preset

    photos.mkdir()
    generator = torch.Generator().manual_seed(0)
    for index, view in enumerate(true_views(folder, count)):
        exposure = 2 ** (2 * torch.rand(1, generator=generator) - 1.3)
        camera = replace(IspParameters.draw(1, generator, Preset.PAPER), exposure=exposure)
        varied = simulate_full_size(view.copy(), camera) if index else view
        Image.fromarray(varied).save(photos / f"{index:05}.jpg", quality=97, subsampling=0)


def score_tenths(folder: Path, count: int, out: Path) -> list[float]:
    """The mean PSNR of each tenth of the row, without the reference."""
    errors = [
        np.mean(np.square(np.asarray(Image.open(out / f"{index:05}.jpg"), np.float32) - view))
        for index, view in enumerate(true_views(folder, count))
    ]
    return [part.mean() for part in np.array_split(10 * np.log10(255**2 / np.array(errors[1:])), 10)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[300, 3000])
    args = parser.parse_args()
    print(f"{'views':>6}{'seconds':>9}{'ratio':>7}{'peak GB':>9}  PSNR by tenths")
    times = []
    for count in args.counts:
        with tempfile.TemporaryDirectory() as scratch:
            photos, out = Path(scratch, "photos"), Path(scratch, "out")
            with ProcessPoolExecutor(1, get_context("spawn")) as helper:  # as in end_to_end.py
                helper.submit(write_views, args.folder, count, photos).result()
            seconds, peak = time_chroma("harmonize", photos, "--ref", "00000.jpg", "--out", out)
            times.append(seconds)
            tenths = " ".join(f"{score:.1f}" for score in score_tenths(args.folder, count, out))
            print(f"{count:6}{seconds:9.1f}{seconds / times[0]:7.1f}{peak:9.2f}  {tenths}", flush=True)


if __name__ == "__main__":
    main()
