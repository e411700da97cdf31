"""What is there for one photo only: people, vehicles, roadworks and banners."""

from itertools import pairwise

import numpy as np

from . import textures
from .cameras import Shot
from .models import Library
from .people import person
from .shapes import Model, Patch, Random, paint, pick
from .street import ROAD, Street, ground_level, is_clear
from .vehicles import vehicle

_EVENTS = ("SALE", "FESTIVAL", "OPEN DAY", "CONCERT", "TO LET", "MUSEUM", "CIRCUS", "WELCOME")
_ORANGE, _WHITE = paint("f05a14"), paint("e8e8e4")
_ATTEMPTS = 30


def draw_transients(random: Random, street: Street, shot: Shot, library: Library) -> Model:
    """Things in front of this camera that stand clear of it, of the street's furniture and of each other."""
    crowd = _Crowd(random, street, shot)
    for _ in range(pick(random, (0, 1, 1, 2, 3))):
        crowd.drive(library.standing(random, "vehicles") or vehicle(random))
    for number in range(random.integers(2, 8)):
        # The first two are as close as passers-by get.
        apparent = random.uniform(0.45, 0.9) if number < 2 else random.uniform(0.12, 0.45)
        crowd.stand(library.standing(random, "people") or person(random), 1.7 * shot.focal / apparent)
    for _ in range(random.integers(3)):
        crowd.stand(pick(random, (_cones, _barrier, _warning))(random), random.uniform(5, 14))
    _, down, forward = shot.axes
    over_their_heads = (forward + down * 0.5 / shot.focal)[1] > 0.1  # even the picture's lower edge
    for _ in range(2 if over_their_heads else pick(random, (0, 1, 1, 2))):
        crowd.hang()
    return crowd.model


class _Crowd:
    def __init__(self, random: Random, street: Street, shot: Shot) -> None:
        self.random, self.street, self.shot = random, street, shot
        self.model = Model()
        self.taken = [(shot.position[0], shot.position[2], 1.0)]

    def stand(self, thing: Model, distance: float) -> None:
        radius = thing.footprint()
        for _ in range(_ATTEMPTS):
            x, z = self.shot.position[::2] + self._heading() * distance * self.random.uniform(0.8, 1.2)
            if self._claim([x], z, radius):
                self.model.add(thing, (x, ground_level(z), z), self.random.uniform(0, 2 * np.pi))
                return
            distance = 0.9 * distance + 0.5  # towards 5 m, where there is always room

    def drive(self, thing: Model) -> None:
        half_width, _, half_length = thing.bounds()[1]
        start = self.shot.position[::2]
        for _ in range(_ATTEMPTS):
            lane, heading = self.random.integers(4), self._heading()
            z = np.linspace(ROAD[0] + 1.4, ROAD[1] - 1.4, 4)[lane]
            distance = (z - start[1]) / heading[1]
            x = start[0] + distance * heading[0]
            along = x + np.linspace(-1, 1, 7) * (half_length - half_width / 2)
            if 3 + half_length / 2 < distance < 35 and self._claim(along.tolist(), z, half_width + 0.1):
                self.model.add(thing, (x, ground_level(z), z), np.pi / 2 if lane > 1 else -np.pi / 2)
                return

    def hang(self) -> None:
        """A banner, where the line of sight meets a facade."""
        random, start, heading = self.random, self.shot.position[::2], self._heading()
        x = start[0] - start[1] * heading[0] / min(heading[1], -0.1)
        for (left, right), height in self.street.fronts:
            if left < x < right:
                half, drop = random.uniform((0.7, 3), (1.3, 6)) if random.random() < 0.5 else (3.2, 1.5)
                top = min(height, 4 + drop + random.uniform(0, 3))
                place = (np.clip(x, left + half, right - half), top, random.uniform(1.05, 1.3))
                self.model.add(_banner(random, half, min(drop, top - 3.7)), place)

    def _heading(self) -> np.ndarray:
        """[2]: a direction in x and z that lies within the picture."""
        right, _, forward = self.shot.axes
        return (forward + right * self.random.uniform(-0.45, 0.45) / self.shot.focal)[::2]

    def _claim(self, xs: list[float], z: float, radius: float) -> bool:
        if free := all(self.street.is_free(x, z, radius) and is_clear(self.taken, x, z, radius) for x in xs):
            self.taken += [(x, z, radius) for x in xs]
        return free


def _banner(random: Random, half: float, drop: float) -> Model:
    """Rippled cloth that hangs from y = 0, on brackets that reach back to the wall."""
    model, edges = Model(), np.linspace(0, 1, 13)
    uv = np.array([[(a, 1), (b, 1), (b, 0), (a, 1), (b, 0), (a, 0)] for a, b in pairwise(edges)])
    u, v = uv.reshape(-1, 3, 2).transpose(2, 0, 1)
    cloth = np.stack([(2 * u - 1) * half, -v * drop, 0.09 * v * np.sin(u * random.uniform(8, 16))], -1)
    picture = textures.lettering(random, pick(random, _EVENTS), 2 * half / drop)
    model.patches.append(Patch(cloth, picture, np.stack([u, v], -1)))
    for x in (-half, half):
        model.tube([(x, 0, 0.05), (x, 0, -1.4)], 0.025, paint("303234"), 4)
    return model


def _cones(random: Random) -> Model:
    cone, model = Model(), Model()
    cone.box((-0.19, 0.19), (0, 0.04), (-0.19, 0.19), _ORANGE)
    cone.lathe((0.04, 0.72), (0.15, 0.025), _ORANGE)
    cone.lathe((0.34, 0.5), (0.1, 0.071), _WHITE)
    model.add(cone, np.outer(np.linspace(-0.9, 0.9, random.integers(2, 4)), (1, 0, 0)))
    return model


def _barrier(random: Random) -> Model:
    model, stripe = Model(), pick(random, (_ORANGE, paint("c81c1c")))
    for x in (-0.9, 0.9):
        model.box((x - 0.03, x + 0.03), (0, 1.1), (-0.06, -0.02), _WHITE)
        model.box((x - 0.08, x + 0.08), (0, 0.08), (-0.3, 0.3), paint("202020"))
    for number, x in enumerate(np.arange(-1, 1, 0.25)):
        for y in (0.4, 0.82):
            model.box((x, x + 0.25), (y, y + 0.22), (-0.02, 0.02), _WHITE if number % 2 else stripe)
    return model


def _warning(random: Random) -> Model:
    model, text = Model(), pick(random, ("ROAD\nWORK", "DETOUR", "SLOW", "NO\nENTRY"))
    face = textures.lettering(random, text, 1, (pick(random, ("#f2c21a", "#f07818")), "#141414"))
    (board := Model()).panel((-0.5, 0.5), (0.7, 1.7), 0.02, face)
    for turn in (0, np.pi):
        model.add(board, turn=turn)
    for x in (-0.4, 0.4):
        for z in (-0.35, 0.35):
            model.tube([(x, 0, z), (x, 0.75, 0)], 0.02, paint("505254"), 4)
    return model
