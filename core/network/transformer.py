"""The network's forward pass (section 3.2 of the CHROMA paper), for numpy and torch alike.

B counts scenes, N each one's frames, J a frame's tokens and C their width. Grids are D x H x W.
"""

from typing import NamedTuple

import numpy as np

from .architecture import Architecture
from .evidence import gather_evidence
from .layers import Array, Layers, Shapes, linear_shapes, mlp_shapes, norm_shapes
from .steering import Steering, steering_shapes

LOG_CONFIDENCE_BOUND = 3.0  # the least expected error is then 0.0025, about what 8 bits hold
TOUCH_UP = 0.02  # beside a fit the head has little left to do, and at full scale it only adds noise


class Prediction(NamedTuple):
    grids: Array  # [B, N, 12, D, H, W]
    confidence: Array  # [B, N, 1, D, H, W], positive: CONFIDENCE_BETA over the expected error


def weight_shapes(architecture: Architecture) -> Shapes:
    width, hidden = architecture.width, architecture.expansion * architecture.width
    shapes: Shapes = {"positions": (architecture.columns**2, width), "reference": (width,)}
    shapes |= linear_shapes("patches", 3 * architecture.patch**2, width)
    blocks = [
        f"encoder/{i}/{kind}" for i in range(architecture.encoder_pairs) for kind in ("frame", "global")
    ]
    blocks += [
        f"decoder/{i}/{kind}" for i in range(architecture.decoder_pairs) for kind in ("frame", "cross")
    ]
    for at in blocks:
        shapes |= norm_shapes(f"{at}/norm", width) | mlp_shapes(f"{at}/mlp", width, hidden, width)
        for part in ("query", "key", "value", "out"):
            shapes |= linear_shapes(f"{at}/{part}", width, width)
    shapes |= mlp_shapes("head", width, hidden, 13 * architecture.levels)
    return shapes | (steering_shapes(architecture) if architecture.fits else {})


def forward(
    layers: Layers, architecture: Architecture, frames: Array, reference: Array, *, guarded: bool = False
) -> Prediction:
    """Frames are [B, N, 3, S, S] and the reference [B, 3, S, S], in 0..1.

    Training rewards an exact identity so well that the gate also shuts on one odd frame among steady ones.
    Prediction is `guarded` against that.
    """
    xp, (scenes, count) = layers.xp, frames.shape[:2]
    tokens = _embed(layers, architecture, frames)
    anchor = _embed(layers, architecture, reference[:, None]) + layers.weights["reference"]
    steering = None
    if architecture.fits:
        evidence = gather_evidence(layers.to_numpy(frames), layers.to_numpy(reference), architecture)
        steering = Steering(layers, architecture, evidence, scenes)
        tokens = steering.round(tokens, 0)

    def block(x: Array, name: str, others: Array = None) -> Array:
        return _block(layers, x, name, architecture.heads, others)

    tokens = xp.concatenate([anchor, tokens], axis=1)
    for index in range(architecture.encoder_pairs):
        tokens = block(tokens, f"encoder/{index}/frame")
        # Across views at corresponding positions, which is linear in J.
        tokens = block(tokens.swapaxes(1, 2), f"encoder/{index}/global").swapaxes(1, 2)
    anchor, tokens = tokens[:, 0], tokens[:, 1:]
    if steering:
        tokens = steering.round(tokens, 1)

    for index in range(architecture.decoder_pairs):
        tokens = block(tokens, f"decoder/{index}/frame")
        together = tokens.reshape(scenes, -1, architecture.width)
        tokens = block(together, f"decoder/{index}/cross", anchor).reshape(tokens.shape)
    if steering:
        tokens = steering.round(tokens, 2)

    shape = (scenes, count, -1, architecture.levels, architecture.columns, architecture.columns)
    vertices = layers.mlp(tokens, "head").swapaxes(2, 3).reshape(shape)
    change = vertices[:, :, :12]
    if steering:
        change = TOUCH_UP * change + steering.change().reshape(shape)
        need = xp.maximum(steering.need(), steering.oddness()) if guarded else steering.need()
        change = change * need.reshape(scenes, count, 1, 1, 1, 1)
    identity = layers.from_numpy(np.eye(3, 4, dtype=np.float32).reshape(12, 1, 1, 1))
    log_confidence = LOG_CONFIDENCE_BOUND * xp.tanh(vertices[:, :, 12:] / LOG_CONFIDENCE_BOUND)
    return Prediction(identity + change, xp.exp(log_confidence))


def _embed(layers: Layers, architecture: Architecture, pictures: Array) -> Array:
    """[B, N, 3, S, S] to [B, N, J, C]."""
    columns, patch = architecture.columns, architecture.patch
    split = (2 * pictures - 1).reshape(-1, 3, columns, patch, columns, patch)
    patches = layers.xp.moveaxis(split, (2, 4), (1, 2)).reshape(*pictures.shape[:2], columns**2, -1)
    return layers.linear(patches, "patches") + layers.weights["positions"]


def _block(layers: Layers, tokens: Array, name: str, heads: int, others: Array) -> Array:
    """Attention along the last axis but one, to `others` if given, and an MLP. Each has a norm before it."""

    def split(x: Array, part: str) -> Array:
        projected = layers.linear(x, f"{name}/{part}")
        return projected.reshape(-1, x.shape[-2], heads, x.shape[-1] // heads).swapaxes(1, 2)

    own = layers.norm(tokens, f"{name}/norm")
    seen = own if others is None else layers.norm(others, f"{name}/norm")
    mixed = layers.attend(split(own, "query"), split(seen, "key"), split(seen, "value"))
    tokens = tokens + layers.linear(mixed.swapaxes(1, 2).reshape(tokens.shape), f"{name}/out")
    return tokens + layers.mlp(tokens, f"{name}/mlp")
