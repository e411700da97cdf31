"""Two folders' pictures, paired by name and brought to one size."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from ..collection.finding import Collection, Entry
from ..collection.pairing import pair_names, same_shape
from ..errors import InputError
from ..photos.orientation import upright
from ..photos.reading import read_header
from ..photos.thumbnail import Thumbnail, read_thumbnail
from ..wording import count, first_few
from .metrics import SSIM_WINDOW, can_score


@dataclass(frozen=True)
class Pair:
    picture: np.ndarray  # [h, w, 3] float32 in 0..1, as is the truth
    truth: np.ndarray
    valid: np.ndarray | None  # [h, w] bool: the truth's mask and alpha
    resized: bool  # whether the two files differ in size


def pair_up(pictures: Collection, truth: Collection) -> tuple[list[tuple[Entry, Entry]], list[str]]:
    """The pairs, and notes. One folder may hold more than the other, but not each of them."""
    true_entries = {entry.name: entry for entry in truth.photos}
    partner = pair_names([entry.name for entry in pictures.photos], true_entries)
    taken = set(partner.values())
    lone_pictures = [entry.name for entry in pictures.photos if entry.name not in partner]
    lone_truth = [name for name in true_entries if name not in taken]
    if lone_pictures and lone_truth:
        raise InputError(
            f"{pictures.root} and {truth.root} do not pair up: "
            f"only the first has {first_few(lone_pictures)}, and only the second {first_few(lone_truth)}; "
            "give each pair one name (suffixes may differ), or leave the others out with --exclude"
        )
    notes = [
        f"{own.root}: {count(len(lone), 'picture')} not scored, as {other.root} lacks {first_few(lone)}"
        for own, other, lone in ((pictures, truth, lone_pictures), (truth, pictures, lone_truth))
        if lone
    ]
    return [(e, true_entries[partner[e.name]]) for e in pictures.photos if e.name in partner], notes


def read_pair(picture: Entry, truth: Entry, long_side: int | None, max_pixels: int) -> Pair:
    """At the smaller one's size, or at `long_side` if that is less."""
    headers = [read_header(entry.path, max_pixels) for entry in (picture, truth)]
    sizes = [(header.width, header.height) for header in headers]
    side = min(max(sizes[0]), max(sizes[1]), long_side or max(sizes[0]))
    ours = read_thumbnail(picture.path, side, None, max_pixels)
    true = read_thumbnail(truth.path, side, truth.mask, max_pixels)
    if not same_shape(*sizes):  # some tools turn what they write upright
        ours, true = _upright(ours), _upright(true)
    size = true.rgb.shape[1], true.rgb.shape[0]
    if not same_shape((ours.rgb.shape[1], ours.rgb.shape[0]), size):
        raise InputError(
            "{}: is {} x {}, and {} is {} x {}; a pair must have one shape".format(
                picture.path, *sizes[0], truth.path, *sizes[1]
            )
        )
    if not can_score(true.rgb.shape, true.valid):
        raise InputError(f"{truth.path}: is wholly masked, or under {SSIM_WINDOW} pixels wide or high")
    rgb = cv2.resize(ours.unit_rgb(), size)  # at most by a pixel of rounding
    return Pair(rgb.clip(0, 1), true.unit_rgb().clip(0, 1), true.valid, sorted(sizes[0]) != sorted(sizes[1]))


def _upright(photo: Thumbnail) -> Thumbnail:
    valid = None if photo.valid is None else upright(photo.valid, photo.orientation)
    return replace(photo, rgb=upright(photo.rgb, photo.orientation), valid=valid)
