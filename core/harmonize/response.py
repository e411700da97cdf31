"""The camera response model: how one photo's colours become the colours that all photos share.

    shared = linear_to_srgb(gain * mix @ curve(light(xy) * srgb_to_linear(rgb)) + flare)

`light` undoes the lens's falloff towards the corners, and uneven light by a smooth field over the frame.
`curve` is a tone curve, piecewise linear from log to log, so that a gamma is one slope. `mix` is a colour
matrix, and `gain` is exposure and white balance. The model is invertible, and never reverses tones.

Colours are [..., 3, S] float32 for S samples, and positions are [..., 2, S] in 0..1 of the width and height.
Parameters are [..., PARAMETER_COUNT], laid out by the slices below. All zeros is the identity.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from ...kernels.tone_curve.interface import apply_tone_curves
from ..colour import LUMA, encoding_slope, linear_to_srgb, srgb_to_linear

# Opponent colour axes, as columns: brighter, warmer, greener.
OPPONENTS = np.array([[1, 1, -0.5], [1, 0, 0.5], [1, -1, -0.5]], np.float32)
_MIX_ROWS, _MIX_COLUMNS = np.nonzero(1 - np.eye(3))
DESATURATION = LUMA[_MIX_COLUMNS] / np.linalg.norm(LUMA[_MIX_COLUMNS])  # the MIX that turns no hue

_BLACK = 0.0005  # added before the logarithm
_KNOT_LEVELS = np.array([0, 0.02, 0.055, 0.11, 0.19, 0.3, 0.43, 0.57, 0.71, 0.83, 0.92, 1], np.float32)
_KNOTS = np.log(srgb_to_linear(_KNOT_LEVELS) + _BLACK)
_SPANS = np.diff(_KNOTS)
# [pieces, knots]: which pieces lie before a knot; and which one starts there, less the one that ends.
_BEFORE_KNOT = np.triu(np.ones((len(_SPANS), len(_KNOTS)), np.float32), 1)
_BENDS = (np.eye(*_BEFORE_KNOT.shape) - np.eye(*_BEFORE_KNOT.shape, 1)).astype(np.float32)
_BELOW_PIVOT = _SPANS * (np.arange(len(_SPANS)) < 6)  # slopes turn the curve about a middle grey

BRIGHTNESS_MODES, TINT_MODES = 32, 5  # basis functions of the light's fields
_TABLE_SIDE = 96  # at which those are tabulated

GAIN = slice(0, 3)  # logarithms, along OPPONENTS
MIX = slice(3, 9)  # the matrix's entries off the diagonal; its rows sum to 1
FLARE = slice(9, 12)  # along OPPONENTS
SLOPES = slice(12, 12 + len(_SPANS))  # logarithms, one for each piece of the curve
FALLOFF = slice(SLOPES.stop, SLOPES.stop + 1)  # the log brightness that the corners have lost
BRIGHTNESS = slice(FALLOFF.stop, FALLOFF.stop + BRIGHTNESS_MODES)  # the field of log brightness
TINT = slice(BRIGHTNESS.stop, BRIGHTNESS.stop + 2 * TINT_MODES)  # those of log warmth and log greenness
GLOBAL_COUNT = FALLOFF.stop  # the leading parameters, which are the camera's: all but the fields
PARAMETER_COUNT = TINT.stop


@dataclass(frozen=True)
class CameraResponse:
    """The responses of a batch of photos, each evaluated at S positions."""

    light: np.ndarray  # [..., 3 or 1, S or 1]
    gain: np.ndarray  # [..., 3, 1]
    mix: np.ndarray  # [..., 3, 3]
    flare: np.ndarray  # [..., 3, 1]
    slopes: np.ndarray  # [..., pieces]
    radial: np.ndarray  # [..., 1, S or 1]: the squared distance from the centre, less its mean
    modes: np.ndarray | None  # [..., BRIGHTNESS_MODES, S]; None without the fields

    @classmethod
    def from_parameters(cls, parameters: np.ndarray, xy: np.ndarray) -> "CameraResponse":
        """Unpack parameters, and evaluate their light at `xy`. The first GLOBAL_COUNT may come alone."""
        parameters = parameters.astype(np.float32)
        batch = parameters.shape[:-1]
        radial = 2 * ((xy - 0.5) ** 2).sum(axis=-2, keepdims=True) - 1 / 3
        log_light, modes = parameters[..., FALLOFF, None] * radial, None
        if parameters.shape[-1] == PARAMETER_COUNT:
            modes = field_basis(xy)
            fields = np.zeros((*batch, 3, BRIGHTNESS_MODES), np.float32)
            fields[..., 0, :] = parameters[..., BRIGHTNESS]
            fields[..., 1:, :TINT_MODES] = parameters[..., TINT].reshape(*batch, 2, TINT_MODES)
            log_light = log_light + OPPONENTS @ fields @ modes
        mix = np.zeros((*batch, 3, 3), np.float32)
        mix[..., _MIX_ROWS, _MIX_COLUMNS] = parameters[..., MIX]
        mix[..., range(3), range(3)] = 1 - mix.sum(axis=-1)
        flare = OPPONENTS @ parameters[..., FLARE, None]
        slopes = np.exp(parameters[..., SLOPES])
        pivot_shift = ((slopes - 1) @ _BELOW_PIVOT)[..., None, None]
        gain = np.exp(OPPONENTS @ parameters[..., GAIN, None] - pivot_shift)
        return cls(np.exp(log_light), gain, mix, flare, slopes, radial, modes)

    def to_shared(self, rgb: np.ndarray) -> np.ndarray:
        """Map the photo's colours to the shared ones."""
        return linear_to_srgb(self._to_shared_linear(rgb))

    def to_photo(self, other: "CameraResponse", rgb: np.ndarray) -> np.ndarray:
        """Map the photo's colours to another's: this response, then the inverse of the other."""
        curved = other._unmix(self._to_shared_linear(rgb))
        return linear_to_srgb(_tone_curve(curved, _SPANS * other.slopes, 1 / other.slopes) / other.light)

    def jacobian(self, shared: np.ndarray, whitening: np.ndarray, count: int) -> np.ndarray:
        """Differentiate `whitening @ to_shared(rgb)` by the first `count` parameters.

        Args:
            shared: [..., 3, S]. The derivative is taken at the `rgb` that gives these colours.
            whitening: [..., 3, 3, S], a matrix for each sample.

        Returns:
            [..., count, 3, S]. Below, `by_x` is the derivative by x, as [..., in, out, S].
        """
        linear = srgb_to_linear(shared)
        by_linear = (whitening * encoding_slope(linear)[..., None, :, :]).swapaxes(-2, -3)
        result = np.empty((*shared.shape[:-2], max(count, GLOBAL_COUNT), *shared.shape[-2:]), np.float32)
        result[..., GAIN, :, :] = _chain_rule(OPPONENTS, by_linear * (linear - self.flare)[..., None, :])
        if count <= GAIN.stop:
            return result[..., :count, :, :]

        unmixed, by_mixed = self._unmix(linear), by_linear * self.gain[..., None, :]
        by_unmixed = _chain_rule(self.mix, by_mixed)
        exchanged = unmixed[..., _MIX_COLUMNS, None, :] - unmixed[..., _MIX_ROWS, None, :]
        result[..., MIX, :, :] = by_mixed[..., _MIX_ROWS, :, :] * exchanged
        result[..., FLARE, :, :] = _chain_rule(OPPONENTS, by_linear)
        curved = np.maximum(unmixed, 0) + _BLACK
        by_log_curved = by_unmixed * curved[..., None, :]
        pieces = _pieces_below(np.log(curved), _SPANS * self.slopes)
        result[..., SLOPES, :, :] = np.einsum("...kcs,...cos->...kos", pieces, by_log_curved)
        result[..., SLOPES, :, :] -= (self.slopes * _BELOW_PIVOT)[..., None, None] * result[..., :1, :, :]
        # The curve is close to one power, whose exponent stands in for its slope at each sample.
        exponent = (self.slopes @ _SPANS / _SPANS.sum())[..., None, None]
        curve_slope = (exponent * (1 - _BLACK / curved))[..., None, :]
        by_log_light = _chain_rule(OPPONENTS, by_log_curved * curve_slope)
        result[..., FALLOFF, :, :] = self.radial[..., None, :] * by_log_light[..., :1, :, :]
        if self.modes is not None and count == PARAMETER_COUNT:
            modes = self.modes[..., None, :]
            np.multiply(modes, by_log_light[..., :1, :, :], out=result[..., BRIGHTNESS, :, :])
            tints = modes[..., None, :TINT_MODES, :, :] * by_log_light[..., 1:, None, :, :]
            result[..., TINT, :, :] = tints.reshape(result[..., TINT, :, :].shape)
        return result[..., :count, :, :]

    def _to_shared_linear(self, rgb: np.ndarray) -> np.ndarray:
        curved = _tone_curve(self.light * srgb_to_linear(rgb), _SPANS, self.slopes)
        return self.gain * (self.mix @ curved) + self.flare

    def _unmix(self, linear: np.ndarray) -> np.ndarray:
        """Undo flare, gain and matrix, which leaves the tone curve's output."""
        return np.linalg.inv(self.mix) @ ((linear - self.flare) / self.gain)


def field_basis(xy: np.ndarray) -> np.ndarray:
    """Evaluate the basis of smooth fields at positions: [..., BRIGHTNESS_MODES, S], the broadest first.

    Standard normal coefficients give a field with a mean of 0 and a root mean square near 1.
    """
    cell = (xy * (_TABLE_SIDE - 1) + 0.5).astype(np.intp)
    values = _basis_table()[cell[..., 1, :] * _TABLE_SIDE + cell[..., 0, :]]
    return np.ascontiguousarray(values.swapaxes(-1, -2))


def lattice(side: int) -> np.ndarray:
    """Lay out side x side positions from corner to corner, row by row: [2, side ** 2] float32."""
    steps = np.linspace(0, 1, side)
    return np.reshape(np.meshgrid(steps, steps), (2, -1)).astype(np.float32)


@cache
def _basis_table() -> np.ndarray:
    """Tabulate the leading eigenfunctions of a Gaussian process: [_TABLE_SIDE ** 2, BRIGHTNESS_MODES]."""
    nodes = lattice(12)

    def covariance(xy: np.ndarray) -> np.ndarray:
        squared_distance = (xy[0, :, None] - nodes[0]) ** 2 + (xy[1, :, None] - nodes[1]) ** 2
        kernel = np.exp(-squared_distance / (2 * 0.6**2)) + 0.3 * np.exp(-squared_distance / (2 * 0.2**2))
        return kernel - kernel.mean(axis=1, keepdims=True)

    on_nodes = covariance(nodes).astype(np.float64)
    mean = on_nodes.mean(axis=0)
    values, vectors = np.linalg.eigh(on_nodes - mean)
    values, vectors = values[::-1][:BRIGHTNESS_MODES], vectors[:, ::-1][:, :BRIGHTNESS_MODES]
    table = (covariance(lattice(_TABLE_SIDE)) - mean) @ vectors / np.sqrt(values)
    return (table / np.sqrt(values.sum() / nodes.shape[1])).astype(np.float32)


def _tone_curve(linear: np.ndarray, spans: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Apply the curve whose pieces have these spans and slopes. Outside 0..1 it has a slope of 1."""
    return apply_tone_curves(linear, _KNOTS[0] + spans @ _BEFORE_KNOT, (slopes - 1) @ _BENDS, _BLACK)


def _pieces_below(logs: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Measure how much of each of the curve's pieces lies below each value: [..., pieces, 3, S]."""
    starts = _KNOTS[0] + np.cumsum(spans, axis=-1) - spans
    above = logs[..., None, :, :] - starts[..., None, None]
    return np.minimum(np.maximum(above, 0, out=above), spans[..., None, None], out=above)


def _chain_rule(matrix: np.ndarray, derivatives: np.ndarray) -> np.ndarray:
    """Turn derivatives [..., in, out, S] by `matrix @ x` into derivatives by x."""
    flat = derivatives.reshape(*derivatives.shape[:-2], -1)
    return (matrix.swapaxes(-1, -2) @ flat).reshape(derivatives.shape)
