"""Time the SIFT kernel against OpenCV's SIFT, on one thread.

python benchmarks/sift.py [PHOTO]    # by default, a drawn scene
"""

import argparse
from functools import partial
from pathlib import Path
from timeit import repeat

import cv2
from chroma3d.core.datasets.demo_painting import draw_harbour
from chroma3d.core.io.image import Thumbnail, read_thumbnail
from chroma3d.core.sfm.features import SiftConfig
from chroma3d.kernels.backends import SUPPORTED_PATHS, forced_path
from chroma3d.kernels.sift.interface import detect_sift

CASES = ((320, 500), (1280, 4096))  # long side and keypoints: harmonizing's coarse tries, and pose recovery


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photo", nargs="?", type=Path)
    path, contrast = parser.parse_args().photo, SiftConfig.min_contrast
    cv2.setNumThreads(1)
    for side, count in CASES:
        photo = (
            read_thumbnail(path, side) if path else Thumbnail(draw_harbour(width=side, height=side * 3 // 4))
        )
        grey = cv2.equalizeHist(cv2.cvtColor(photo.in_srgb().rgb, cv2.COLOR_RGB2GRAY))
        peer = cv2.SIFT.create(count, contrastThreshold=3 * contrast)
        theirs = min(repeat(partial(peer.detectAndCompute, grey, None), number=1, repeat=5))
        line = f"{grey.shape[1]} x {grey.shape[0]}, {count} keypoints: OpenCV {1e3 * theirs:.0f} ms"
        for name in SUPPORTED_PATHS:
            with forced_path(name):
                ours = min(repeat(partial(detect_sift, grey, count, contrast), number=1, repeat=5))
            line += f"; {name} {1e3 * ours:.1f} ms, {theirs / ours:.1f}x"
        print(line)


if __name__ == "__main__":
    main()
