"""Outlining what is in one photo only."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy.ndimage import label

from .comparing import SUSPICIOUS, Testimony
from .filling import fill_in

_UNSUPPORTED = 0.3  # a smaller share of agreeing photos bears nothing out
_SPECK = 5  # pixels; thinner errors come from edges that are slightly off
_GLARING = 1.8  # an error that counts even where it is thinner, as a distant walker is
_REACH = 10  # pixels from a sure error, within which a suspicious one counts too
_MOTLEY = 25  # levels of colour
_UNLIKE = 50  # levels of colour
_HEADS = 0.02  # radians above the horizon
_HOLE, _MARGIN = 9, 3  # pixels


def find_transients(error: np.ndarray, testimony: Testimony) -> np.ndarray:
    """[h, w] bool: the patches where a photo contradicts the scene, while other photos bear the scene out.

    Where they all differ from the scene, it is the scene that is wrong, and a mask would keep it so.
    """
    error = error * np.clip((testimony.support - _UNSUPPORTED) / 0.2, 0, 1)
    sure = _opened(error > 1, _SPECK) | _opened(error > _GLARING, 3)
    likely = _opened(error > SUSPICIOUS, 3) & (cv2.dilate(sure.astype(np.uint8), _disc(2 * _REACH + 1)) > 0)
    closed = cv2.morphologyEx(_touching(likely, sure).astype(np.uint8), cv2.MORPH_CLOSE, _disc(_HOLE))
    found = cv2.dilate(closed, _disc(2 * _MARGIN + 1))
    # A crowd does not end where the other photos' frames do.
    heard = cv2.erode((~testimony.alone).astype(np.float32), _disc(_HOLE))
    continued = fill_in(found.astype(np.float32), heard) > 0.5
    return (found > 0) | continued & (testimony.doubt > 0.5)


def find_crowd(rgb: np.ndarray, plain: np.ndarray, elevations: np.ndarray, doubt: np.ndarray) -> np.ndarray:
    """[h, w] bool: motley colours below eye level that no other photo shows.

    In a busy square every photo has its own crowd, and none bears out the ground beneath.
    """
    colours = cv2.GaussianBlur(rgb.astype(np.float32), (0, 0), 1.5)
    motley = cv2.blur(np.linalg.norm(colours - plain, axis=2), (11, 11)) > _MOTLEY
    crowd = (motley & (doubt > 0.5) & (elevations < _HEADS)).astype(np.uint8)
    return cv2.morphologyEx(crowd, cv2.MORPH_CLOSE, _disc(21)) > 0


def with_legs(
    transients: np.ndarray,
    rgb: np.ndarray,
    ground: np.ndarray,
    support: np.ndarray,
    soils: Sequence[np.ndarray],
) -> np.ndarray:
    """[h, w] bool: the transients, continued over the `ground` that no other photo bears out.

    A patch there belongs to a transient that it touches, unless it has the ground's colour: this photo's,
    or one of the other photos' `soils`.
    """
    hidden, bare = ground & transients, ground & ~transients
    if not (hidden.any() and bare.any()):
        return transients
    own = np.median(rgb[bare], axis=0)
    # A hue that the transients have and no other photo's ground has is the rest of a van.
    is_foreign = len(soils) > 0 and all(np.ptp(own - soil) > _UNLIKE for soil in soils)
    if not is_foreign or np.linalg.norm(own - np.median(rgb[hidden], axis=0)) > _UNLIKE:
        soils = [*soils, own]
    odd, colours = ground & (support < _UNSUPPORTED), cv2.medianBlur(rgb, 5)
    for soil in soils:
        odd[odd] = np.linalg.norm(colours[odd] - soil, axis=1) > _UNLIKE
    legs = _touching(_opened(odd, 3), transients).astype(np.uint8)
    return transients | (cv2.dilate(legs, _disc(2 * _MARGIN + 1)) > 0)


def _touching(mask: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The connected patches of `mask` that share a pixel with `other`."""
    labels, count = label(mask)
    return (np.bincount(labels[other], minlength=count + 1) > 0)[labels] & mask


def _opened(mask: np.ndarray, diameter: int) -> np.ndarray:
    return cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_OPEN, _disc(diameter)) > 0


def _disc(diameter: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))
