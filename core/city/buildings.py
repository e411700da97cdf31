"""A whole building: facades, a cornice and a roof."""

import numpy as np

from .facades import Style, facade
from .shapes import Model, Random, Texture, any_paint, paint, pick


def building(
    random: Random,
    style: Style,
    roofing: Texture,
    width: float,
    depth: float,
    storeys: int,
    *,
    open_sides: tuple[bool, bool] = (False, False),
    detailed: bool = True,
) -> Model:
    """Its front is centred on the origin. Only sides that are open (left, right) have windows."""
    model, half = Model(), width / 2
    top = style.ground_floor + storeys * style.storey
    model.add(facade(random, style, width, storeys, detailed=detailed))
    model.panel((-half, half), (0, top), -depth, style.wall)
    for side, is_open in zip((-1, 1), open_sides, strict=True):
        wall = facade(random, style, depth, storeys, detailed=detailed) if is_open else Model()
        if not is_open:
            wall.panel((-depth / 2, depth / 2), (0, top), 0, style.wall)
        model.add(wall, (side * half, 0, -depth / 2), side * np.pi / 2)

    profile = (
        [(0, 0.05), (0.5, 0.05)] if style.is_modern else [(0, 0.06), (0.2, 0.1), (0.3, 0.45), (0.5, 0.55)]
    )
    model.loft([_ring(half, depth, top + rise, -out) for rise, out in profile], style.trim)
    if detailed and not style.is_modern:
        bracket = Model()
        bracket.box((-0.09, 0.09), (top - 0.1, top + 0.28), (0, 0.34), style.trim)
        model.add(bracket, np.outer(np.linspace(0.3 - half, half - 0.3, round(width / 0.8)), (1, 0, 0)))
        model.tube([(half - 0.12, 0, 0.2), (half - 0.12, top, 0.2)], 0.055, paint("55585a"), 5)
    _roof(model, random, style, roofing, half, depth, top + 0.5)
    return model


def _ring(half: float, depth: float, y: float, inset: float) -> list[tuple[float, float, float]]:
    x, front, back = half - inset, -inset, inset - depth
    return [(-x, y, front), (x, y, front), (x, y, back), (-x, y, back)]


def _roof(
    model: Model, random: Random, style: Style, roofing: Texture, half: float, depth: float, eaves: float
) -> None:
    kind = (
        "flat"
        if style.is_modern
        else pick(random, ("flat", "hipped", "mansard", "mansard", "gable", "tower"))
    )
    rise, inset = {"flat": (0.7, 0.0), "mansard": (2.8, 1.0)}.get(kind, (random.uniform(3, 4.5), 4.5))
    rings = [_ring(half, depth, eaves, 0), _ring(half, depth, eaves + rise, inset)]
    model.loft(rings, style.wall if kind == "flat" else roofing)
    if kind == "mansard":
        dormer = Model()
        dormer.prism([(-0.6, 0), (0.6, 0), (0.6, 1.6), (0, 2.1), (-0.6, 1.6)], (-1.2, -0.1), style.trim)
        dormer.panel((-0.4, 0.4), (0.4, 1.5), -0.09, paint("20262c", "glass"))
        model.add(dormer, [(x, eaves, 0) for x in np.linspace(2 - half, half - 2, round(half / 1.6))])
    elif kind == "gable":
        span = min(half - 0.5, 4.5)
        model.prism([(-span, eaves), (span, eaves), (0, eaves + rise)], (-4.6, 0.02), style.wall)
        for side in (-span - 0.3, span + 0.3):
            verge = [(side, eaves), (side, eaves + 0.3), (0, eaves + rise + 0.4), (0, eaves + rise + 0.1)]
            model.prism(verge, (-4.6, 0.4), style.trim)
        _roundel(model, style, eaves + 0.4 * rise, 0.02, "20262c")
    elif kind == "tower":
        model.box((-1.8, 1.8), (eaves, eaves + 4), (-3.6, 0.02), style.wall)
        model.box((-2.1, 2.1), (eaves + 4, eaves + 4.3), (-3.9, 0.3), style.trim)
        _roundel(model, style, eaves + 2.4, 0.02, "e8e4d4")
        cap = Model()
        radii = pick(random, ((2, 1.9, 1.4, 0.3, 0.03), (2.1, 1.6, 1.15, 0.8, 0.03)))
        cap.lathe((0, 0.9, 1.8, 2.5, 5), radii, any_paint(random, "5f9482 4c5058 8a4a34"))
        model.add(cap, (0, eaves + 4.3, -1.8))
    for x in random.uniform(1.5 - half, half - 1.5, random.integers(1, 4)):
        model.box(
            (x - 0.5, x + 0.5), (eaves, eaves + rise + random.uniform(0.6, 1.4)), (-3.4, -2.7), style.base
        )


def _roundel(model: Model, style: Style, y: float, z: float, colour: str) -> None:
    model.tube([(0, y, z), (0, y, z + 0.1)], 0.8, style.trim, 14)
    model.tube([(0, y, z), (0, y, z + 0.12)], 0.62, paint(colour, "glass"), 14)
