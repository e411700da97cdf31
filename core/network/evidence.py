"""What a frame's colours should become, as a linear problem for the network to weigh.

A grid is a sum of T terms, each a colour matrix times a function of tone times a function of position.
Each of R samples is a colour of the frame and one of the reference: first the two halves of Q pairs of
patches, then pairs of statistics. A sample gives three equations: brightness, and two of hue.
"""

from dataclasses import dataclass, fields
from functools import cache
from itertools import product

import numpy as np

from ..colour import LUMA
from ..grids.interpolation import hats
from .architecture import Architecture
from .patches import CUES, Candidates, patch_centres

QUANTILES = 12
POOLED_SAMPLES = 2 * QUANTILES + 6  # by brightness, channel by channel, and the ends of the colours' axes
PATCH_FEATURES = CUES + 22
FRAME_FEATURES = 3 * 3 * (POOLED_SAMPLES + 1)
DIFFERENCES = 12  # in brightness and two hues: of shadows, midtones, highlights and the mean
TONES = 7
OPPONENTS = np.array([[1 / 3, 1 / 3, 1 / 3], [1, 0, -1], [-0.5, 1, -0.5]], np.float32)


def _terms() -> list[tuple[np.ndarray, int, tuple[int, int]]]:
    """Each one's 3 x 4 matrix at a plausible size, its tone (0 is all), and its half waves in x and y."""
    axes = np.array([[1, 1, 1], [1, 0, -1], [-0.5, 1, -0.5]])
    gain, warmth, tint = (np.eye(3, 4) * axis[:, None] for axis in axes)
    lift, *casts = (np.outer(axis, [0, 0, 0, 1]) for axis in axes)
    mixes = [np.outer(axis, [*hue, 0]) for axis in axes for hue in OPPONENTS[1:]]
    saturation = gain - np.outer([1, 1, 1], [*LUMA, 0])
    overall = [0.3 * gain, 0.1 * warmth, 0.05 * tint, 0.05 * lift, 0.15 * saturation]
    overall += [0.01 * cast for cast in casts] + [0.05 * mix for mix in mixes]
    by_tone = [0.04 * gain, 0.01 * lift, 0.01 * warmth, 0.005 * tint, 0.05 * saturation]
    terms = [(matrix, 0, (0, 0)) for matrix in overall]
    terms += [(matrix, tone + 1, (0, 0)) for matrix in by_tone for tone in range(TONES)]
    for matrix, most in ((0.04 * gain, 5), (0.01 * lift, 2), (0.008 * warmth, 2), (0.005 * tint, 2)):
        waves = [pair for pair in product(range(5), repeat=2) if 0 < sum(pair) <= most]
        terms += [(matrix / sum(pair), 0, (pair[0], pair[1])) for pair in waves]
    return terms


_MATRICES, _TONE_OF, _WAVES = map(np.array, zip(*_terms(), strict=True))
MATRICES = _MATRICES.astype(np.float32)  # [T, 3, 4]; the first is a gain
TERMS = len(MATRICES)
_EQUATIONS = (OPPONENTS @ MATRICES).transpose(2, 1, 0).reshape(4, -1)


@dataclass(frozen=True)
class Evidence:
    """Of F frames. The terms act on a frame times its `gain`, and add to that."""

    gain: np.ndarray  # [F] gives the frame the reference's mean brightness
    tones: np.ndarray  # [F, D, T] each term's strength at each level of the grid
    design: np.ndarray  # [F, 3 R, T]
    wanted: np.ndarray  # [F, 3 R]
    level: np.ndarray  # [F] the reference's brightness
    own: np.ndarray  # [F, Q, 6] the frame's patches times its gain, as brightness and hue
    theirs: np.ndarray  # [F, Q, 6] the reference's patches at the same places
    differences: np.ndarray  # [F, DIFFERENCES] of the statistics of the frame, as it is, from the reference's
    patch_features: np.ndarray  # [F, Q, PATCH_FEATURES]
    frame_features: np.ndarray  # [F, FRAME_FEATURES]


def gather_evidence(frames: np.ndarray, references: np.ndarray, architecture: Architecture) -> Evidence:
    """For frames [B, N, 3, S, S] and references [B, 3, S, S], so F is B N."""
    rows = []
    for scene, reference in zip(frames, references, strict=True):
        picture = np.ascontiguousarray(reference.transpose(1, 2, 0))
        candidates, pooled = Candidates(picture, architecture), _pooled(reference)
        colours = candidates.colours()
        rows += [_of_frame(frame, candidates, colours, pooled, architecture) for frame in scene]
    return Evidence(*(np.concatenate([getattr(row, f.name) for row in rows]) for f in fields(Evidence)))


@cache
def term_places(architecture: Architecture) -> np.ndarray:
    """[T, H W]: each term's strength at each column of the grid."""
    across, down = np.cos(np.pi * _WAVES.T[..., None] * np.linspace(0, 1, architecture.columns))
    return (down[:, :, None] * across[:, None]).reshape(TERMS, -1).astype(np.float32)


@cache
def _sample_places(architecture: Architecture) -> np.ndarray:
    """[R, T]. Statistics have no position, so they say nothing of the terms that depend on one."""
    across, down = (hats(axis, architecture.columns) for axis in patch_centres(architecture).T)
    at_patches = (down[:, :, None] * across[:, None]).reshape(len(down), -1) @ term_places(architecture).T
    everywhere = np.tile(~_WAVES.any(axis=1), (POOLED_SAMPLES, 1))
    return np.concatenate([at_patches.repeat(2, axis=0), everywhere], dtype=np.float32)


def _of_frame(
    frame: np.ndarray,
    candidates: Candidates,
    their_colours: np.ndarray,
    their_pooled: np.ndarray,
    architecture: Architecture,
) -> Evidence:
    partners = candidates.partners(np.ascontiguousarray(frame.transpose(1, 2, 0)))
    pooled = _pooled(frame)
    ranked = pooled[:QUANTILES] @ LUMA
    level, their_level = ranked.mean() + 0.005, (their_pooled[:QUANTILES] @ LUMA).mean() + 0.005
    gain = their_level / level
    own = np.concatenate([partners.own.reshape(-1, 3), pooled[:-1]])
    theirs = np.concatenate([partners.theirs.reshape(-1, 3), their_pooled[:-1]])

    tones = _tones(ranked, architecture.levels)
    strengths = (hats(own @ LUMA, architecture.levels) @ tones) * _sample_places(architecture)
    design = (gain * own @ _EQUATIONS[:3] + _EQUATIONS[3]).reshape(-1, 3, TERMS) * strengths[:, None]

    def logs(colours: np.ndarray, about: float) -> np.ndarray:
        """Brightness, and hue on a scale to match."""
        return np.log(colours.clip(0) / about + 0.05) @ OPPONENTS.T * np.array([1.5, 3, 6], np.float32)

    mine, partner = logs(partners.own, level), logs(partners.theirs, their_level)
    tops = [np.exp(15 * (colours.max(axis=2) - 1)) * 2 for colours in (partners.own, partners.theirs)]
    patch_features = [partners.cues, mine, partner, np.tanh(2 * (partner - mine)), *tops]
    frame_features = [
        logs(pooled, 0.4),
        logs(their_pooled, 0.4),
        2 * (logs(their_pooled, their_level) - logs(pooled, level)),
    ]
    apart = (logs(pooled, 0.4) - logs(their_pooled, 0.4))[:QUANTILES]
    differences = np.vstack([apart.reshape(3, -1, 3).mean(axis=1), apart[2:-2].mean(axis=0)])
    return Evidence(
        np.array([gain], np.float32),
        tones[None],
        design.reshape(1, -1, TERMS),
        ((theirs - gain * own) @ OPPONENTS.T).reshape(1, -1),
        np.array([their_level], np.float32),
        (gain * partners.own @ OPPONENTS.T).reshape(1, -1, 6),
        (their_colours @ OPPONENTS.T).reshape(1, -1, 6),
        differences.reshape(1, -1),
        np.concatenate([part.reshape(1, len(mine), -1) for part in patch_features], axis=2),
        np.concatenate(frame_features).reshape(1, -1),
    )


def _pooled(planes: np.ndarray) -> np.ndarray:
    """[POOLED_SAMPLES + 1, 3] of a picture [3, S, S]: its statistics, then the mean size of its edges."""
    pixels = planes[:, ::2, ::2].reshape(3, -1)
    # Closer together at both ends, where curves bend and cameras clip.
    edges = (0.5 - 0.5 * np.cos(np.linspace(0, np.pi, QUANTILES + 1))) * pixels.shape[1]
    starts = edges[:-1].astype(int)
    counts = np.diff(starts, append=pixels.shape[1]).clip(1)
    orders = pixels[:, np.argsort(LUMA @ pixels)], np.sort(pixels, axis=1)
    means = [(np.add.reduceat(ordered, starts, axis=1) / counts).T for ordered in orders]
    # A Cholesky factor, brightness first: a change of exposure or saturation only scales its columns.
    factor = np.linalg.cholesky(np.cov(OPPONENTS @ pixels) + 1e-6 * np.eye(3))
    axes, centre = np.linalg.solve(OPPONENTS, factor * [1, 2, 2]).T, pixels.mean(axis=1)
    return np.vstack(
        [*means, centre + axes, centre - axes, 8 * abs(np.diff(planes, axis=1)).mean(axis=(1, 2))],
        dtype=np.float32,
    )


def _tones(ranked: np.ndarray, levels: int) -> np.ndarray:
    """[D, T]. Bumps are spaced by both rank and value, so they crowd where the frame's own tones are."""
    luma = np.linspace(0, 1, levels, dtype=np.float32)
    rank = 0.5 + 0.5 * np.tanh((luma[:, None] - ranked) * (levels - 1)).mean(axis=1)
    along = 0.6 * rank + 0.4 * np.sqrt(luma)
    bumps = np.exp(-np.square((along[:, None] - np.linspace(0, 1, TONES, dtype=np.float32)) * (TONES - 2)))
    return np.column_stack([np.ones(levels, np.float32), bumps])[:, _TONE_OF]
