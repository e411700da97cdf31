"""Where the photographers stand, as in section 3.3 and appendix A of the Wild3R paper."""

from dataclasses import dataclass

import numpy as np

from .dataset import ViewRecord
from .shapes import Random
from .street import Street, ground_level

FAN_DEGREES = 120
DISTANCES = (10, 25)
HEIGHTS = (1, 2)
FIELDS_DEGREES = (40, 100)
HIGHEST_AIMS = (3, 12)
_AIM_SHARE = 0.5  # of the target's height; the paper chose for each building
_ELBOW_ROOM = 1.2


@dataclass(frozen=True)
class Shot:
    """In the frame that the street is built in."""

    position: np.ndarray  # [3]
    axes: np.ndarray  # [3, 3], whose rows point right, down and forward
    field_degrees: float

    @property
    def focal(self) -> float:
        """In picture widths."""
        return float(0.5 / np.tan(np.radians(self.field_degrees) / 2))

    def record(self, size: int, *, transients: bool) -> ViewRecord:
        """The stored world is this one turned half round x, so that -y is up."""
        pose = np.c_[self.axes * (1, -1, -1), -self.axes @ self.position]
        return ViewRecord(focal=self.focal * size, world_to_camera=pose.tolist(), transients=transients)


def draw_shot(random: Random, street: Street, *, aim_low: bool = False) -> Shot:
    while True:  # furniture takes up a small part of the fan
        bearing = np.radians(FAN_DEGREES) * random.uniform(-0.5, 0.5)
        x, z = random.uniform(*DISTANCES) * np.array([np.sin(bearing), np.cos(bearing)])
        if street.is_free(x, z, _ELBOW_ROOM):
            break
    position = np.array([x, ground_level(z) + random.uniform(*HEIGHTS), z])
    highest = np.clip(_AIM_SHARE * street.target_height, *HIGHEST_AIMS)
    aims = ((-3, 2, 0), (3, 6, 0)) if aim_low else ((-2, 1.5, -2), (2, highest, 2))
    forward = random.uniform(*aims) - position
    right = np.cross(forward, (0, 1, 0))
    axes = np.array([right, np.cross(forward, right), forward])
    return Shot(position, axes / np.linalg.norm(axes, axis=1, keepdims=True), random.uniform(*FIELDS_DEGREES))
