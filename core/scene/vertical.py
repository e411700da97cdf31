"""Which way is up: in a stored photo, and for cameras that look straight down."""

import numpy as np

# By EXIF orientation: where a viewer's top lies, in degrees clockwise in the stored image.
TOP_DEGREES = {1: 0, 2: 0, 3: 180, 4: 180, 5: 270, 6: 270, 7: 90, 8: 90}
_ONE_WAY = 0.9  # the length of the cameras' mean axis, from which they all look one way
_OPPOSED = 0.15  # the share of pairs of photos whose tops are opposed; one photo in twelve makes it


def top_of(orientation: int) -> np.ndarray:
    """[3]: the top of the picture as a viewer shows it, in the camera's frame."""
    angle = np.radians(TOP_DEGREES[orientation])
    return np.array([np.sin(angle), -np.cos(angle), 0])


def upright_quarters(orientation: int) -> int:
    """The anticlockwise quarter turns that put a stored photo's top up. No camera can follow a mirroring."""
    return TOP_DEGREES[orientation] // 90


def up_from_above(tops: np.ndarray, forwards: np.ndarray) -> np.ndarray | None:
    """[3] if the cameras look down, as from a drone that flies to and fro. Both are [V, 3], in the world.

    Nobody turns a camera upside down before a wall. Above the ground, a picture's top is only its heading.
    """
    axis = forwards.mean(axis=0)
    if np.linalg.norm(axis) > _ONE_WAY and (tops @ tops.T < -0.5).mean() > _OPPOSED:
        return -axis / np.linalg.norm(axis)
    return None
