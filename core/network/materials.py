"""Cross-attention in colour. Views that match nowhere still show the same materials, in other amounts.

Each patch finds the mean of the colours near its own, once among the reference's patches and once among its
frame's. The difference is what its material still lacks, and is zero if both show the same. F counts frames,
and Q their patches. A patch is 6 numbers: the brightness and two hues of each of its halves.
"""

import numpy as np

from .layers import Array, Layers

AXES = 8  # a patch's colours, then its position
FEATURES = 24
# How near is near before any training: colours in units of the reference's brightness, positions in sides.
REACH = np.array([0.2, 0.1, 0.06, 0.2, 0.1, 0.06, 0.7, 0.7], np.float32)
OVERSHOOT = 1.5  # a local mean moves less than the colours do


def compare_materials(
    layers: Layers, own: Array, theirs: Array, places: Array, sharpness: Array
) -> tuple[Array, Array]:
    """What each patch lacks [F, Q, 6], and features [F, Q, FEATURES] that say how far to believe that.

    `own` and `theirs` are [F, Q, 6], `places` [F, Q, 2], and `sharpness` [F, Q, AXES] is in logits.
    """
    xp, reach = layers.xp, layers.from_numpy(REACH)
    points = xp.stack([xp.concatenate([colours, places], axis=2) for colours in (own, theirs)], 1) / reach
    few = points[:, :, ::3]  # a third serves as well, and visits each corner of a token in turn
    moments = xp.concatenate([few, few**2], axis=3)
    # A query times these is minus half a weighted squared distance, but for a term in the query alone.
    weight = xp.exp(2 * xp.tanh(0.5 * sharpness))
    query = xp.concatenate([weight * points[:, 0], -0.5 * weight], axis=2) * (2 * AXES) ** 0.5
    near = layers.attend(xp.stack([query, query], 1), moments, moments)
    mean, square = near[..., :6], near[..., AXES : AXES + 6]
    lack = mean[:, 1] - mean[:, 0]
    spread = xp.log(abs(square - mean**2) + 0.02) + 1.5
    features = [xp.tanh(lack), xp.log(lack**2 + 0.003) / 2 + 1.5, spread[:, 0], spread[:, 1]]
    return OVERSHOOT * lack * reach[:6], xp.concatenate(features, axis=2)
