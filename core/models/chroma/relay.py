"""Passing the reference's look on to the frames that share little with it.

The network is sure of a frame that overlaps its reference, and guesses at the others. A frame that it has
corrected with confidence can serve those as a nearer reference. Frames do so in the order of their expected
errors, as in Dijkstra's algorithm, and variances add along the way. Then each frame is predicted from its
nearest neighbours too, whose errors partly cancel in the average. The paper has neither step.

N counts the frames, which are [3, S, S] float32 in 0..1.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ....kernels.slicing.arrays import apply_grid
from ...runtime import Workers, thread_limit
from .config import CONFIDENCE_BETA, ChromaConfig
from .features import describe_content
from .model import ChromaNetwork, GridPrediction


@dataclass(frozen=True)
class RelayConfig:
    """Which frames are predicted again, and how far the new prediction is trusted."""

    neighbours: int = 8  # a frame may serve so many of those that look most like it
    max_attempts: int = 4  # at a frame, which bounds the work
    # A frame is served only if its variance is over this many times its server's, plus that of the best link.
    min_variance_ratio: float = 1.4
    min_link_error: float = 0.006
    # An estimate weighs its error to minus this power. That is over 2, as the errors are correlated.
    sharpness: float = 4.0
    averaged_neighbours: int = 7  # whose estimates of a frame join the reference's in the end


@dataclass(frozen=True)
class _Estimate:
    """A frame's grid, and its expected error."""

    grid: np.ndarray  # [12, D, H, W]
    errors: np.ndarray  # [1, D, H, W]
    mean_error: float  # over the frame's pixels

    @classmethod
    def of(cls, frame: np.ndarray, grid: np.ndarray, errors: np.ndarray) -> "_Estimate":
        return cls(grid, errors, float(apply_grid(errors, frame.transpose(1, 2, 0)).mean()))


def relay_prediction(
    network: ChromaNetwork,
    frames: np.ndarray,
    direct: GridPrediction[np.ndarray],
    *,
    workers: Workers,
    config: RelayConfig = RelayConfig(),
) -> GridPrediction[np.ndarray]:
    """Improve on `direct`, which `network.predict` gave for `frames` [N, 3, S, S]."""
    if len(frames) < 2:
        return direct
    first = list(map(_Estimate.of, frames, direct.grids, CONFIDENCE_BETA / direct.confidence))
    nearest = _nearest_frames(frames, network.config, config.neighbours, workers)
    candidates = [[estimate] for estimate in first]
    with thread_limit(1):
        relayed = _relay(network, frames, first, nearest, config, workers)

        def serve_neighbours(server: int) -> list[tuple[int, _Estimate]]:
            served = np.flatnonzero((nearest[:, : config.averaged_neighbours] == server).any(axis=1))
            return list(_serve(network, frames, server, relayed[server], served))

        with workers.progress(len(frames), "Averaging") as bar:
            for estimates in workers.map(serve_neighbours, range(len(frames))):
                for frame, estimate in estimates:
                    candidates[frame].append(estimate)
                bar.update()
    final = [_average(estimates, config) for estimates in candidates]
    grids, errors = np.stack([each.grid for each in final]), np.stack([each.errors for each in final])
    return GridPrediction(grids, CONFIDENCE_BETA / errors)


def _relay(
    network: ChromaNetwork,
    frames: np.ndarray,
    direct: list[_Estimate],
    nearest: np.ndarray,
    config: RelayConfig,
    workers: Workers,
) -> list[_Estimate]:
    """Let each frame, surest first, serve those of its `nearest` that are clearly less sure."""
    estimates, errors = list(direct), np.array([estimate.mean_error for estimate in direct])
    is_open, attempts = np.ones(len(frames), bool), np.zeros(len(frames), int)
    with workers.progress(len(frames), "Relaying") as bar:
        while is_open.any():
            server = int(np.where(is_open, errors, np.inf).argmin())
            is_open[server], near = False, nearest[server]
            worthwhile = config.min_variance_ratio * errors[server] ** 2 + config.min_link_error**2
            served = near[
                is_open[near] & (attempts[near] < config.max_attempts) & (errors[near] ** 2 > worthwhile)
            ]
            attempts[served] += 1
            for frame, estimate in _serve(network, frames, server, estimates[server], served):
                estimates[frame] = _average([estimates[frame], estimate], config)
                errors[frame] = estimates[frame].mean_error
            bar.update()
    return estimates


def _serve(
    network: ChromaNetwork, frames: np.ndarray, server: int, estimate: _Estimate, served: np.ndarray
) -> Iterator[tuple[int, _Estimate]]:
    """Predict each `served` frame, with the `server` as its `estimate` corrects it for their reference."""
    if not len(served):
        return
    corrected = correct_frame(estimate.grid, frames[server])
    for frame, grid, confidence in zip(
        served, *network.predict_group(frames[served], corrected), strict=True
    ):
        errors = np.hypot(CONFIDENCE_BETA / confidence, estimate.mean_error)
        yield frame, _Estimate.of(frames[frame], grid, errors)


def _average(estimates: list[_Estimate], config: RelayConfig) -> _Estimate:
    """Weigh the estimates of one frame by their errors."""
    weights = [estimate.mean_error**-config.sharpness for estimate in estimates]
    shares = np.array(weights, np.float32) / np.float32(sum(weights))
    return _Estimate(
        np.tensordot(shares, [estimate.grid for estimate in estimates], 1),
        np.tensordot(shares, [estimate.errors for estimate in estimates], 1),
        float(shares @ [estimate.mean_error for estimate in estimates]),
    )


def _nearest_frames(frames: np.ndarray, config: ChromaConfig, count: int, workers: Workers) -> np.ndarray:
    """List the others that look most like each frame, the nearest first: [N, at most `count`]."""
    contents = np.stack(list(workers.map(lambda frame: describe_content(frame, config), list(frames))))
    contents -= contents.mean(axis=0)  # which leaves what sets each frame apart
    contents /= np.linalg.norm(contents, axis=1, keepdims=True) + 1e-9
    distances = contents @ -contents.T
    np.fill_diagonal(distances, np.inf)
    return distances.argsort(axis=1, kind="stable")[:, : min(count, len(frames) - 1)]


def correct_frame(grid: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Apply a grid to a frame, giving another input for the network."""
    return apply_grid(grid, frame.transpose(1, 2, 0)).clip(0, 1).transpose(2, 0, 1)
