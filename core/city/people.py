"""Pedestrians, standing or in mid-stride."""

import numpy as np

from .shapes import Model, Random, any_paint, circle, paint

_SKIN = "e8b898 d8a078 b87c54 8a5836 5c3a26"
_HAIR = "1c1816 3a281c 6a4424 b89858 a8a4a0"
_TOPS = "c42a2a 2450a0 e8e4dc 202226 e0b028 2c7a48 d86a28 8a3a8c 58a8c8 d880a0 a08c68"
_LEGWEAR = "283858 3c5478 1c1c20 54504a a89878"


def person(random: Random) -> Model:
    body = Model()
    skin, top, legwear = (any_paint(random, colours) for colours in (_SKIN, _TOPS, _LEGWEAR))
    shoes, hair = any_paint(random, "1c1c1c e0e0dc 4a3020"), any_paint(random, _HAIR)
    stride, bare_arms, long_coat = random.uniform(-0.32, 0.32), random.random() < 0.35, random.random() < 0.3

    trunk = [(0.9, 0.175, 0.115), (1.08, 0.16, 0.11), (1.3, 0.19, 0.125), (1.43, 0.2, 0.1), (1.5, 0.07, 0.06)]
    if long_coat:
        trunk.insert(0, (0.58, 0.23, 0.21))
    body.loft([np.insert(circle(12) * radii, 1, y, axis=1) for y, *radii in trunk], top)
    body.lathe((1.48, 1.58), 0.048, skin, 8)
    body.ball((0, 1.64, 0.01), (0.082, 0.11, 0.095), skin)
    body.ball((0, 1.68, -0.018), (0.092, 0.09, 0.1), hair)
    body.ball((0, 1.63, 0.1), (0.014, 0.022, 0.018), skin)
    if random.random() < 0.4:
        body.ball((0, 1.56, -0.055), (0.1, 0.17, 0.07), hair)
    for side in (-1, 1):
        step = side * stride
        body.panel((side * 0.02, side * 0.048), (1.652, 1.664), 0.1, paint("201814"))
        leg = [(side * 0.085, 0.95, 0), (side * 0.095, 0.5, 0.5 * step + 0.04), (side * 0.1, 0.07, step)]
        body.tube(leg, (0.092, 0.066, 0.048), legwear)
        body.ball((side * 0.1, 0.045, step + 0.05), (0.052, 0.048, 0.135), shoes)
        elbow = (side * 0.245, 1.14, -0.3 * step - 0.02)
        hand = (side * 0.24, 0.9, 0.07 - 0.7 * step) if random.random() < 0.75 else (side * 0.12, 1.25, 0.25)
        body.ball((side * 0.19, 1.41, 0), 0.062, top)
        body.tube([(side * 0.2, 1.42, 0), elbow], (0.058, 0.046), top)
        body.tube([elbow, hand], (0.045, 0.032), skin if bare_arms else top)
        body.ball(hand, (0.036, 0.055, 0.04), skin)
    if (luggage := random.random()) < 0.25:
        body.ball((0, 1.22, -0.18), (0.16, 0.23, 0.11), any_paint(random, _TOPS))
    elif luggage < 0.45:
        body.box((0.22, 0.32), (0.5, 0.85), (-0.15, 0.2), any_paint(random, _TOPS))

    girth = random.uniform(0.95, 1.2)
    (model := Model()).add(body, scale=random.uniform(0.9, 1.07) * np.array([girth, 1, girth]))
    return model
