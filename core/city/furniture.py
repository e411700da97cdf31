"""What stays on a pavement: trees, lamps, benches, bins and bollards."""

import numpy as np

from .shapes import Model, Paint, Patch, Random, any_paint, paint

_LEAVES = 1400


def tree(random: Random, foliage: Paint) -> Model:
    model, bark = Model(), any_paint(random, "54463a 6a6052")
    fork, spread = random.uniform(2.6, 3.3), random.uniform(0.9, 1.3)
    model.lathe((0, 0.4, fork), (0.24, 0.17, 0.13), bark, 7)
    tips = random.uniform((-spread, 1, -spread), (spread, 3.6, spread), (9, 3)) + np.array([0, fork, 0])
    for tip in tips:
        model.tube([(0, fork - 0.2, 0), tip], (0.08, 0.02), bark, 4)
    outwards = random.normal(size=(_LEAVES, 3))
    outwards *= random.uniform(0.4, 1.1, (_LEAVES, 1)) / np.linalg.norm(outwards, axis=1, keepdims=True)
    centres = random.choice(tips, _LEAVES) + outwards
    leaves = centres[:, None] + random.normal(0, 0.14, (_LEAVES, 3, 3))
    model.patches.append(Patch(leaves, Paint(foliage.colour * random.uniform(0.6, 1.5, (_LEAVES, 1)))))
    return model


def lamp(random: Random) -> Model:
    model, metal, glass = Model(), any_paint(random, "22262a 24382e 6c7074"), paint("e8e4d0")
    if random.random() < 0.5:
        model.lathe((0, 0.9, 1.05, 3.7), (0.13, 0.11, 0.06, 0.04), metal, 7)
        model.lathe((3.7, 4.2), (0.12, 0.24), glass, 6)
        model.lathe((4.2, 4.4, 4.6), (0.3, 0.07, 0.01), metal, 6)
    else:
        model.lathe((0, 1.2, 6.5), (0.11, 0.08, 0.05), metal, 7)
        model.tube([(0, 6.4, 0), (0, 6.85, 0.7), (0, 6.95, 1.5)], 0.04, metal, 5)
        model.box((-0.15, 0.15), (6.88, 7), (1.4, 2.1), metal)
        model.box((-0.11, 0.11), (6.82, 6.88), (1.5, 2.05), glass)
    return model


def bench(random: Random) -> Model:
    model, wood = Model(), any_paint(random, "7a5636 2c4a38")
    for slat in range(3):
        model.box((-0.9, 0.9), (0.42, 0.46), (0.15 * slat - 0.2, 0.15 * slat - 0.08), wood)
        model.box((-0.9, 0.9), (0.53 + 0.13 * slat, 0.63 + 0.13 * slat), (-0.27, -0.23), wood)
    for x in (-0.75, 0.75):
        model.box((x - 0.03, x + 0.03), (0, 0.42), (-0.27, 0.2), paint("26282b"))
        model.box((x - 0.03, x + 0.03), (0.42, 0.88), (-0.31, -0.27), paint("26282b"))
    return model


def post(random: Random) -> Model:
    """A bin, a hydrant or a bollard."""
    model = Model()
    heights, radii, colours = (
        ((0, 0.85, 0.87, 1), (0.22, 0.27, 0.3, 0.12), "2c4034 44484c"),
        ((0, 0.55, 0.57, 0.65, 0.8), (0.11, 0.11, 0.16, 0.13, 0.03), "a82820"),
        ((0, 0.8, 0.86, 0.95), (0.08, 0.06, 0.09, 0.03), "26282b"),
    )[random.integers(3)]
    model.lathe(heights, radii, any_paint(random, colours), 8)
    return model
