"""A least-squares fit inside the network. Tokens say how far to believe each sample, and see what is left.

A transformer needs very long training to learn regression to within a percent. Given the solver, it has
only to learn what to believe. The letters are those of `evidence.py`; J counts a frame's tokens.
"""

import numpy as np

from .architecture import Architecture
from .evidence import (
    FRAME_FEATURES,
    MATRICES,
    PATCH_FEATURES,
    POOLED_SAMPLES,
    TERMS,
    Evidence,
    term_places,
)
from .layers import Array, Layers, Shapes, linear_shapes, mlp_shapes, norm_shapes

ROUNDS = 3  # before the encoder, after it, and after the decoder
PATCH_WIDTH = 32
# No sample is believed to better than 1% in brightness and 0.4% in hue. That also keeps float32 enough.
MAX_PRECISION = np.array([1e4, 6e4, 6e4], np.float32)
OPENING_RATE = 100  # the fit's share starts at 0, so that a new model is the identity, and is soon 1
_DECISIONS = 3 * POOLED_SAMPLES + 2 * TERMS + 1


def steering_shapes(architecture: Architecture) -> Shapes:
    width = architecture.width
    shapes: Shapes = {"fit/opening": (1,)}
    shapes |= linear_shapes("fit/patches", PATCH_FEATURES, PATCH_WIDTH)
    shapes |= linear_shapes("fit/frame", FRAME_FEATURES, width)
    for at in (f"fit/{index}" for index in range(ROUNDS)):
        shapes |= norm_shapes(f"{at}/norm", width) | linear_shapes(f"{at}/read", width, 4 * PATCH_WIDTH)
        shapes |= mlp_shapes(f"{at}/patches", PATCH_WIDTH, 2 * PATCH_WIDTH, PATCH_WIDTH)
        shapes |= linear_shapes(f"{at}/pool", width + PATCH_WIDTH, width)
        shapes |= linear_shapes(f"{at}/belief/head/out", PATCH_WIDTH, 6)
        shapes |= mlp_shapes(f"{at}/prior/head", width, 2 * width, _DECISIONS)
        shapes |= linear_shapes(f"{at}/residuals", 12, PATCH_WIDTH)
        shapes |= linear_shapes(f"{at}/solution", TERMS, width)
        shapes |= linear_shapes(f"{at}/write", 4 * PATCH_WIDTH, width)
    return shapes


class Steering:
    """One forward pass's state: a vector for each patch and each frame, and the latest solution."""

    def __init__(self, layers: Layers, architecture: Architecture, evidence: Evidence) -> None:
        self._layers, self._architecture = layers, architecture
        self._gain, self._tones = layers.from_numpy(evidence.gain), layers.from_numpy(evidence.tones)
        self._design, self._wanted = layers.from_numpy(evidence.design), layers.from_numpy(evidence.wanted)
        features = layers.from_numpy(evidence.patch_features)
        self._support = features[..., :1]
        self._patches = layers.linear(features, "fit/patches")  # [F, Q, PATCH_WIDTH]
        self._frame = layers.linear(layers.from_numpy(evidence.frame_features), "fit/frame")  # [F, C]
        self._solution: Array = None  # [F, T]

    def round(self, tokens: Array, index: int) -> Array:
        """Solve once more. Tokens [B, N, J, C] come back knowing how that went."""
        layers, xp, at = self._layers, self._layers.xp, f"fit/{index}"
        frames, patches = self._patches.shape[:2]
        context = layers.norm(tokens, f"{at}/norm").reshape(frames, -1, tokens.shape[-1])
        self._patches = self._patches + layers.linear(context, f"{at}/read").reshape(self._patches.shape)
        self._patches = self._patches + layers.mlp(self._patches, f"{at}/patches")
        pooled = xp.concatenate([context.mean(1), self._patches.mean(1)], axis=1)
        self._frame = self._frame + layers.linear(pooled, f"{at}/pool")

        # Before any training, a patch is believed as far as its neighbours moved with it.
        beliefs = layers.linear(self._patches, f"{at}/belief/head/out") + 6 * self._support - 7
        self._solution = self._solve(beliefs.reshape(frames, -1), layers.mlp(self._frame, f"{at}/prior/head"))

        residuals = self._wanted - (self._design @ self._solution[..., None])[..., 0]
        residuals = residuals[:, : 6 * patches].reshape(frames, patches, 6)
        seen = xp.concatenate([xp.tanh(20 * residuals), 0.5 * xp.log(residuals**2 + 2e-5) + 4], axis=2)
        self._patches = self._patches + layers.linear(seen, f"{at}/residuals")
        self._frame = self._frame + layers.linear(xp.tanh(0.5 * self._solution), f"{at}/solution")
        written = layers.linear(self._patches.reshape(frames, patches // 4, -1), f"{at}/write")
        return tokens + (written + self._frame[:, None]).reshape(tokens.shape)

    def change(self) -> Array:
        """[F, 12, D, H W]: the latest solution's grids, less the identity."""
        layers, gain = self._layers, self._gain[:, None, None]
        matrices = layers.from_numpy(MATRICES.reshape(TERMS, 12).T.copy())
        on_colour = layers.from_numpy(np.tile(np.array([1, 1, 1, 0], np.float32), 3)[:, None])
        scaled = matrices * (1 + on_colour * (gain - 1)) * self._solution[:, None]  # [F, 12, T]
        terms = (scaled[:, :, None] * self._tones[:, None]) @ layers.from_numpy(
            term_places(self._architecture)
        )
        exposure = (gain - 1) * layers.from_numpy(np.eye(3, 4, dtype=np.float32).reshape(12, 1))
        return (terms + exposure[..., None]) * layers.xp.tanh(OPENING_RATE * layers.weights["fit/opening"])

    def _solve(self, beliefs: Array, decisions: Array) -> Array:
        """The likeliest coefficients [F, T], given logits of the patches' precision and a frame's prior."""
        layers, xp, frames = self._layers, self._layers.xp, len(beliefs)
        pooled = 3 * POOLED_SAMPLES
        logits = xp.concatenate([beliefs, 2 * decisions[:, :pooled] - 5], axis=1)
        precision = layers.sigmoid(logits).reshape(frames, -1, 3) * layers.from_numpy(MAX_PRECISION)
        stiffness = xp.exp(1 + 4 * xp.tanh(0.5 * decisions[:, pooled : pooled + TERMS] - 0.25))
        # With nothing in common, a frame is brought only part of the way to the reference's brightness.
        undone = self._gain[:, None] ** -layers.sigmoid(decisions[:, -1:]) - 1
        first = layers.from_numpy(np.eye(1, TERMS, dtype=np.float32) / MATRICES[0, 0, 0])
        mean = 0.5 * decisions[:, pooled + TERMS : -1] + undone * first

        weighted = (self._design * precision.reshape(frames, -1, 1)).swapaxes(1, 2)
        diagonal = stiffness[:, None] * layers.from_numpy(np.eye(TERMS, dtype=np.float32))
        right = (precision.reshape(frames, 1, -1) * self._wanted[:, None]) @ self._design
        right = right.swapaxes(1, 2) + (stiffness * mean)[..., None]
        return xp.linalg.solve(weighted @ self._design + diagonal, right)[..., 0]
