"""Cars, taxis, vans and buses."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from . import textures
from .shapes import Model, Paint, Random, Span, any_paint, paint, pick

_COLOURS = "b01c1c 1c3c88 e4e4e0 1a1a1c a4a8ac 5c6064 2c6a4c d07020 58a0c0"
_GLASS, _BLACK = paint("1a2228", "glass"), paint("18181a")


@dataclass(frozen=True)
class _Body:
    """Positions along the vehicle run from -1 at the tail to 1 at the nose."""

    half_length: float
    half_width: float
    waist: float
    roof: float
    cabin_foot: Span
    cabin_top: Span
    pillars: tuple[float, ...]  # side windows lie between these shares of the cabin
    wheel: float = 0.33


_BODIES = {
    "saloon": _Body(2.25, 0.9, 0.92, 1.43, (-0.72, 0.46), (-0.45, 0.13), (0.05, 0.48, 0.98)),
    "hatchback": _Body(1.95, 0.87, 0.95, 1.5, (-0.96, 0.5), (-0.74, 0.14), (0.08, 0.5, 0.98)),
    "estate": _Body(2.3, 0.95, 1.08, 1.72, (-0.97, 0.45), (-0.86, 0.18), (0.03, 0.3, 0.62, 0.98), 0.38),
    "van": _Body(2.6, 1.0, 1.25, 2.25, (-0.99, 0.76), (-0.98, 0.5), (0.74, 0.98), 0.36),
    "bus": _Body(
        5.2, 1.25, 1.35, 3.0, (-0.995, 0.995), (-0.98, 0.97), tuple(np.linspace(0.02, 0.99, 8)), 0.5
    ),
}


def vehicle(random: Random) -> Model:
    kind = pick(random, ("saloon", "saloon", "taxi", "hatchback", "hatchback", "estate", "van", "van", "bus"))
    body, model = _BODIES["saloon" if kind == "taxi" else kind], Model()
    coat = any_paint(random, "e8b818" if kind == "taxi" else _COLOURS, "gloss")
    length, width, waist = body.half_length, body.half_width, body.waist

    bonnet = 1 if kind == "bus" else 0.8  # the nose's height, as a share of the waist
    stations = [(-1, 0.88, 0.9), (-0.94, 1, 1), (body.cabin_foot[1] - 0.01, 1, 1)]
    if kind != "bus":
        stations.append((0.92, 0.98, 0.88))
    rings = []
    for along, wide, high in [*stations, (1, 0.88, bonnet)]:
        side = [(0.94, 0.24), (1, 0.4), (1, high * waist - 0.14), (0.92, high * waist)]
        outline = [*side, *((-x, y) for x, y in reversed(side))]
        rings.append([(x * wide * width, y, along * length) for x, y in outline])
    model.loft(rings, coat)
    _cabin(model, body, coat)

    for sign in (-1, 1):
        for z in (-0.6 * length, 0.62 * length):
            for radius, out, colour in ((1.14, 0.004, "0c0c0c"), (1, 0.03, "222224"), (0.6, 0.04, "b0b2b4")):
                hub = [(sign * x, body.wheel, z) for x in (width - 0.25, width + out)]
                model.tube(hub, radius * body.wheel, paint(colour), 14)
        lamps, nose, tail = (sign * 0.5 * width, sign * 0.82 * width), length + 0.01, -length - 0.01
        model.panel(lamps, (0.56, 0.68), nose, paint("e8e8e0", "gloss"))
        model.panel(lamps, (0.62, 0.76), tail, paint("b01010", "gloss"))
        mirror = body.cabin_foot[1] * length - 0.3
        model.box(
            (sign * 0.9 * width, sign * (width + 0.14)), (waist, waist + 0.12), (mirror, mirror + 0.08), coat
        )
        model.box(
            (-0.9 * width, 0.9 * width), (0.24, 0.42), (sign * (length - 0.2), sign * (length + 0.04)), _BLACK
        )
        model.panel((-0.25, 0.25), (0.36, 0.48), sign * (length + 0.05), paint("dcdcd0"))
        if kind in ("van", "bus"):
            text = pick(random, ("DELIVERY", "EXPRESS", "REMOVALS") if kind == "van" else ("CITY TOURS",))
            (advert := Model()).panel((-1, 1), (0.62, 1.1), 0, textures.lettering(random, text, 4))
            model.add(advert, (sign * (width + 0.01), 0, 0), sign * np.pi / 2)
    model.panel((-0.4 * width, 0.4 * width), (0.5, 0.66), length + 0.01, _BLACK)
    if kind == "taxi":
        model.box((-0.25, 0.25), (body.roof, body.roof + 0.15), (-0.4, -0.25), paint("f0ecd8"))
    return model


def _cabin(model: Model, body: _Body, coat: Paint) -> None:
    foot, top = (
        np.array([(-x, y, back), (-x, y, front), (x, y, front), (x, y, back)]) * (1, 1, body.half_length)
        for x, y, (back, front) in (
            (0.92 * body.half_width, body.waist, body.cabin_foot),
            (0.92 * body.half_width - 0.13, body.roof - 0.05, body.cabin_top),
        )
    )
    model.loft([foot, top, top * (0.85, 1, 0.95) + (0, 0.05, 0)], coat)
    sides = [(0, 1, (-1, 0, 0), body.pillars), (3, 2, (1, 0, 0), body.pillars)]
    ends = [(1, 2, (0, 0, 1), (0.03, 0.97)), (0, 3, (0, 0, -1), (0.06, 0.94))]
    for first, second, outwards, pillars in sides + ends:
        corners = np.array([foot[first], foot[second], top[first], top[second]]) + 0.012 * np.array(outwards)
        for start, end in pairwise(pillars):
            shares = [(start + 0.012, 0.06), (end - 0.012, 0.06), (end - 0.012, 0.9), (start + 0.012, 0.9)]
            weights = [np.outer((1 - v, v), (1 - u, u)).ravel() for u, v in shares]
            model.quads(np.array(weights) @ corners, _GLASS)
