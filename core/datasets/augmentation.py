"""Data augmentation for CHROMA: colour changes by the simulated ISP, random crops, and synthetic views.

B is a number of scenes, N of frames besides a scene's reference, and S the side of the network's square
input. Photos are [h, w, 3] uint8. A "quad" is [4, 2]: the corners of a frame, clockwise from its top left,
as (x, y) in 0..1 of the photo that it is cut from.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import cv2
import numpy as np
import torch
from torch import Tensor

from ..colour import LUMINANCE
from ..harmonize.isp import IspParameters, IspPreset, simulate_isp

# The ISP's parameters that are weakened together. A look has none of the last group, as those effects move
# with the camera. Noise and JPEG blocks are left out: at the network's small size they average away.
_EFFECT_GROUPS = (
    ("exposure", "digital_gain"),
    ("white_balance", "colour_matrix"),
    ("gamma",),
    ("tone_slopes", "clipping"),
    ("vignetting", "light", "local_tone"),
)
_MULTIPLICATIVE = {"exposure", "digital_gain", "white_balance", "gamma", "tone_slopes"}

_OVERSAMPLING = 2  # frames are cut this much larger and then averaged, as a photo's thumbnail is
CORNERS = np.array([[-1.0, -1.0], [1.0, -1.0], [1.0, 1.0], [-1.0, 1.0]])


@dataclass(frozen=True)
class IspAugmentationConfig:
    """How often, and how much, the ISP changes frames. Shares are of scenes, unless noted."""

    look_share: float = 0.3  # all frames first get one common look
    from_look_share: float = 0.5  # changes start from that look, not from the photos' own colours
    unchanged_share: float = 0.15  # no frame changes: the network must learn to leave good photos alone
    unchanged_frame_share: float = 0.02  # of the frames of any scene
    outlier_share: float = 0.07  # most frames are unchanged, which must not excuse the others
    outlier_frame_share: float = 0.3  # of such a scene's frames, those that change
    absent_shares: tuple[float, ...] = (0.1, 0.15, 0.2, 0.55, 0.55)  # each group of effects is absent
    mild_share: float = 0.25  # a group of effects is weakened
    bracketed_share: float = 0.1  # frames are also overexposed,
    bracket_stops: float = 2.5  # by up to this much

    # What real collections have, and the ISP's presets lack.
    metered_share: float = 0.0  # exposures scatter evenly about the reference's, in place of day and night,
    metered_stops: float = 1.3  # with a standard deviation of up to this
    cast_share: float = 0.0  # white balance is set for other lamps,
    cast_stops: float = 0.9  # which adds up to this much to red, and takes it from blue
    vivid_share: float = 0.0  # saturation varies,
    saturation_stops: float = 0.6  # by up to this much
    ramp_share: float = 0.0  # light falls off across each frame, as from a window or a low sun,
    ramp_stops: float = 0.6  # with this standard deviation from the middle to an edge, along each axis
    filmic_share: float = 0.0  # the camera has a toe and a shoulder, which bend every change of exposure,
    max_contrast: float = 1.6  # and this slope at most in the midtones
    bright_share: float = 0.0  # the look is overexposed, so that darker frames show what it has clipped,
    bright_stops: float = 1.5  # by up to this much


@dataclass(frozen=True)
class ViewConfig:
    """How frames are cut from photos. Lengths are shares of a side, and other shares are of scenes."""

    min_crop: float = 0.7  # of a real view, which already differs from the others

    # A camera that pans over a single photo.
    min_window: float = 0.35
    max_zoom_stops: float = 0.4
    max_rotation: float = 0.2  # radians
    max_skew: float = 0.15  # of half a side, at each corner

    # What makes synthetic views as hard to match as real ones.
    orbit_share: float = 0.4  # the same things are in view, in shapes that hardly match
    ground_share: float = 0.6  # of orbits: only the floor and an object stay, while the room goes by
    walk_share: float = 0.12  # most views show other things altogether
    unrelated_share: float = 0.75  # of a walk's views
    object_share: float = 0.5  # an object stands before the background
    occluder_share: float = 0.2  # each view has a patch of something else
    max_parallax: float = 0.06  # standard deviation of a smooth displacement
    max_gloss: float = 0.05  # standard deviation of a smooth gain that belongs to the view, and must stay


@dataclass(frozen=True)
class IspAugmentation:
    """The colour changes that turn B scenes' consistent frames into training pairs. It stays on the CPU.

    A scene may first get a look, the same in all its frames, so that the right answer is the reference's
    colours and not merely natural ones. Then each frame but the reference is changed on its own.
    """

    looks: IspParameters  # B
    has_look: Tensor  # [B] bool
    changes: IspParameters  # B * N
    from_look: Tensor  # [B, N] bool
    contrast: Tensor  # [B] of the camera's own tone curve; 1 for none

    @classmethod
    def draw(
        cls,
        scenes: int,
        frames: int,
        preset: IspPreset,
        generator: torch.Generator,
        config: IspAugmentationConfig,
    ) -> "IspAugmentation":
        """Draw the changes for B = `scenes` and N = `frames`."""

        def uniform(*shape: int) -> Tensor:
            return torch.rand(*shape, generator=generator)

        groups = len(_EFFECT_GROUPS)
        look_strengths = uniform(scenes, groups) * (torch.arange(groups) < groups - 1)
        strengths = (uniform(scenes, 1, groups) - torch.tensor(config.absent_shares)) / config.mild_share
        unchanged = uniform(scenes, 1) < config.unchanged_share
        unchanged = unchanged | (uniform(scenes, frames) < config.unchanged_frame_share)
        has_outliers = uniform(scenes, 1) < config.outlier_share
        unchanged |= has_outliers & (uniform(scenes, frames) > config.outlier_frame_share)
        strengths = (strengths.clamp(0, 1) * ~unchanged[..., None]).flatten(0, 1)

        changes = IspParameters.draw(scenes * frames, generator, preset)
        stops = config.bracket_stops * uniform(scenes, frames) * (uniform(scenes, 1) < config.bracketed_share)
        changes = replace(changes, exposure=changes.exposure * stops.flatten().exp2())
        looks = _weaken(IspParameters.draw(scenes, generator, preset), look_strengths)
        has_look = uniform(scenes) < config.look_share
        from_look = unchanged | (uniform(scenes, 1) < config.from_look_share)
        changes = _diversify(changes, scenes, generator, config)
        is_bright = uniform(scenes) < config.bright_share
        gain = (is_bright * config.bright_stops * uniform(scenes)).exp2()
        looks = replace(looks, exposure=torch.where(is_bright, gain, looks.exposure))
        from_look = unchanged | (from_look & ~is_bright[:, None])
        contrast = config.max_contrast ** (uniform(scenes) * (uniform(scenes) < config.filmic_share))
        return cls(looks, has_look | is_bright, _weaken(changes, strengths), from_look, contrast)

    def apply(self, clean: Tensor, scenes: Tensor) -> tuple[Tensor, Tensor]:
        """Make the inputs and targets of b of the B scenes.

        Args:
            clean: [b, 1 + N, S, S, 3] in 0..1, each scene's reference first.
            scenes: [b] their indices among the B.

        Returns:
            The inputs and the targets, both shaped like `clean`. The reference is its own target.
        """
        targets, count = self.with_looks(clean, scenes), clean.shape[1] - 1
        from_look = self.from_look[scenes].to(clean.device)[..., None, None, None]
        changes = _map(self.changes, lambda value: value.unflatten(0, (-1, count))[scenes].flatten(0, 1))
        sources = torch.where(from_look, targets[:, 1:], clean[:, 1:])
        changed = _retake(sources, changes, self.contrast[scenes])
        return torch.cat([targets[:, :1], changed], 1), targets

    def with_looks(self, clean: Tensor, scenes: Tensor) -> Tensor:
        """Make only the targets of `apply`."""
        targets = clean.clone()
        if len(styled := self.has_look[scenes].nonzero().flatten()):
            looks = _map(self.looks, lambda value: value[scenes[styled]].repeat_interleave(clean.shape[1], 0))
            targets[styled] = _retake(clean[styled], looks, self.contrast[scenes[styled]])
        return targets


def _diversify(
    changes: IspParameters, scenes: int, generator: torch.Generator, config: IspAugmentationConfig
) -> IspParameters:
    """Give some of the scenes' B * N changes metered exposures, strong casts, other saturations, or ramps."""
    count = len(changes.exposure)

    def per_scene() -> Tensor:
        return torch.rand(scenes, generator=generator).repeat_interleave(count // scenes)

    def stops(share: float, bound: float) -> Tensor:
        return (per_scene() < share) * bound * (2 * torch.rand(count, generator=generator) - 1)

    metered = config.metered_stops * per_scene().sqrt() * torch.randn(count, generator=generator)
    warmth = stops(config.cast_share, config.cast_stops)
    saturation = stops(config.vivid_share, config.saturation_stops).exp2().view(-1, 1, 1)
    grey = torch.tensor(LUMINANCE).expand(3, 3)
    is_metered = per_scene() < config.metered_share
    slopes = (
        (per_scene() < config.ramp_share) * config.ramp_stops * torch.randn(2, count, generator=generator)
    )
    down, across = slopes[..., None] * torch.linspace(-1, 1, changes.light.shape[-1])
    return replace(
        changes,
        light=changes.light + down[:, None, :, None] + across[:, None, None, :],
        exposure=torch.where(is_metered, metered.exp2() / changes.digital_gain, changes.exposure),
        white_balance=changes.white_balance * torch.outer(warmth, torch.tensor([1.0, 0.0, -1.0])).exp2(),
        colour_matrix=grey.lerp(changes.colour_matrix, saturation),
    )


def _retake(frames: Tensor, parameters: IspParameters, contrast: Tensor) -> Tensor:
    """Run the ISP on [b, n, S, S, 3] frames, and round to 8 bits as a photo's thumbnail is.

    Each scene's own tone curve, of `contrast` [b], is undone before and applied again after.
    """
    retaken = simulate_isp(_filmic_curve(frames, 1 / contrast).flatten(0, 1), parameters).view(frames.shape)
    return _filmic_curve(retaken, contrast).mul_(255).round_().div_(255)


def _filmic_curve(frames: Tensor, contrast: Tensor) -> Tensor:
    """Bend [b, n, S, S, 3] colours by an S-curve. The reciprocal of its `contrast` [b] undoes it."""
    return torch.stack(
        [
            scene if slope == 1 else (slope * scene.logit()).sigmoid()
            for scene, slope in zip(frames, contrast.tolist(), strict=True)
        ]
    )


def _weaken(parameters: IspParameters, strengths: Tensor) -> IspParameters:
    """Scale each group of effects by its [count, groups] strength, from 0 (absent) to 1 (as drawn)."""
    neutral, weakened = IspParameters.neutral(len(strengths)), {}
    for names, strength in zip(_EFFECT_GROUPS, strengths.T, strict=True):
        for name in names:
            value, absent = getattr(parameters, name), getattr(neutral, name)
            weight = strength.view(-1, *[1] * (value.ndim - 1))
            weakened[name] = value**weight if name in _MULTIPLICATIVE else absent.lerp(value, weight)
    return replace(neutral, **weakened)


def _map(parameters: IspParameters, change: Callable[[Tensor], Tensor]) -> IspParameters:
    return IspParameters(*(change(getattr(parameters, field.name)) for field in fields(parameters)))


def crop_views(
    photos: list[np.ndarray], side: int, rng: np.random.Generator, config: ViewConfig
) -> np.ndarray:
    """Cut a large random crop from each real view of a scene, giving [views, S, S, 3] uint8."""
    quads = _reorient(_crop_quads(len(photos), rng, config), rng)
    return np.stack([warp_quad(photo, quad, side) for photo, quad in zip(photos, quads, strict=True)])


def synthesize_views(
    random_photo: Callable[[], np.ndarray],
    count: int,
    side: int,
    rng: np.random.Generator,
    config: ViewConfig,
) -> np.ndarray:
    """Compose `count` views of a made-up scene from unrelated photos, giving [count, S, S, 3] uint8.

    Crops of one photo match each other far too well. Real views have parallax, objects seen from another
    side, gloss, passers-by, and sometimes nothing in common, so each of those is imitated.
    """
    kind = rng.random()
    orbit, walk = kind < config.orbit_share, kind > 1 - config.walk_share
    has_ground = orbit and rng.random() < config.ground_share

    background = random_photo()
    quads = (_orbit_quads if orbit else _pan_quads)(count, rng, config)
    if has_ground:
        quads = quads * 0.5 + rng.uniform(0, 0.5, (count, 1, 2))
    parallax = config.max_parallax * rng.random() ** (0.5 if orbit else 2)
    views = []
    for quad in _reorient(quads, rng):
        photo = random_photo() if walk and rng.random() < config.unrelated_share else background
        views.append(warp_elastic(photo, quad, parallax, side, rng))

    if has_ground:
        views = _add_ground(views, random_photo(), parallax, rng)
    if (has_ground or rng.random() < config.object_share) and not walk:
        foreground = _cut_out_blob(random_photo(), rng.uniform(0.15, 0.4), rng)
        quads = (_orbit_quads if orbit else _crop_quads)(count, rng, config)
        views = [
            _composite(view, warp_elastic(foreground, quad, parallax, side, rng))
            for view, quad in zip(views, quads, strict=True)
        ]
    if rng.random() < config.occluder_share:
        for index, view in enumerate(views):
            occluder = _cut_out_blob(cv2.resize(random_photo(), (side, side)), rng.uniform(0.05, 0.25), rng)
            views[index] = _composite(view, np.roll(occluder, rng.integers(side, size=2), (0, 1)))
    gloss = config.max_gloss * rng.random() ** (1 if orbit else 3)
    return np.stack([add_gloss(view, gloss, rng) for view in views])


def warp_quad(photo: np.ndarray, quad: np.ndarray, side: int) -> np.ndarray:
    """Map a quad of the photo onto a square by a homography, giving [S, S, 3] of the photo's type."""
    large = _OVERSAMPLING * side
    frame = (CORNERS + 1) / 2 * large - 0.5  # OpenCV's pixel centres are at whole numbers
    source = quad * photo.shape[1::-1] - 0.5
    matrix = cv2.getPerspectiveTransform(frame.astype(np.float32), source.astype(np.float32))
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = cv2.warpPerspective(photo, matrix, (large, large), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return cv2.resize(warped, (side, side), interpolation=cv2.INTER_AREA)


def warp_elastic(
    photo: np.ndarray,
    quad: np.ndarray,
    displacement_std: float,
    side: int,
    rng: np.random.Generator,
    border: int = cv2.BORDER_REFLECT,
) -> np.ndarray:
    """Like `warp_quad`, with a smooth random displacement, for any number of channels."""
    large, nodes = _OVERSAMPLING * side, 12
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32)
    displacement = cv2.resize(rng.normal(size=(5, 5, 2)), (nodes, nodes), interpolation=cv2.INTER_CUBIC)
    xy = (np.indices((nodes, nodes)).T + 0.5) / nodes + displacement_std * displacement
    source = (quad * photo.shape[1::-1] - 0.5).astype(np.float32)
    mapped = cv2.perspectiveTransform(xy, cv2.getPerspectiveTransform(square, source)).astype(np.float32)
    # Resizing repeats the outer nodes for half a cell, so that margin is cut off.
    margin = large // (2 * nodes - 2) + 1
    dense = cv2.resize(mapped, (large + 2 * margin,) * 2)[margin:-margin, margin:-margin]
    warped = cv2.remap(photo, dense, None, cv2.INTER_LINEAR, borderMode=border)
    return cv2.resize(warped, (side, side), interpolation=cv2.INTER_AREA)


def _crop_quads(count: int, rng: np.random.Generator, config: ViewConfig) -> np.ndarray:
    """Draw upright quads that each cover most of the photo."""
    halves = rng.uniform(config.min_crop, 1, (count, 1, 2)) / 2
    return place_quads(halves * CORNERS, rng.random((count, 1, 2)))


def _pan_quads(count: int, rng: np.random.Generator, config: ViewConfig) -> np.ndarray:
    """Draw what a moving camera might see of one photo, from a tripod's stillness to a long pan."""
    window, motion = rng.uniform(config.min_window, 1), min(1.0, rng.uniform(0, 1.4))

    def jitter(bound: float, *shape: int) -> np.ndarray:
        return motion * rng.uniform(-bound, bound, (count, *shape))

    halves = window / 2 * 2 ** jitter(config.max_zoom_stops, 1, 1)
    corners = halves * (CORNERS + jitter(config.max_skew, 4, 2))
    corners = corners @ rotations(jitter(config.max_rotation))
    return place_quads(corners, (1 - motion) * rng.random(2) + motion * rng.random((count, 1, 2)))


def _orbit_quads(count: int, rng: np.random.Generator, config: ViewConfig) -> np.ndarray:
    """Draw quads of most of the photo that are rotated far, maybe mirrored, and may reach past its edges."""
    corners = _crop_quads(count, rng, config) - 0.5
    turns = rotations(rng.uniform(0, 1) * rng.normal(size=count))
    mirrors = np.stack([rng.choice([-1, 1], count), np.ones(count)], 1)[:, None]
    return 0.5 + corners @ turns * mirrors + rng.uniform(0, 0.15) * rng.normal(size=(count, 1, 2))


def _reorient(quads: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Turn and mirror all quads alike: photos are corrected as they are stored, upright or not."""
    turned = np.roll(quads, rng.integers(4), axis=1)
    return turned[:, ::-1] if rng.random() < 0.5 else turned


def place_quads(shapes: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Shrink [count, 4, 2] shapes to fit the photo, and shift each by its [count, 1, 2] share of the rest."""
    shapes = shapes - shapes.min(1, keepdims=True)
    shapes = shapes / np.maximum(1, shapes.max((1, 2), keepdims=True))
    return shapes + positions * (1 - shapes.max(1, keepdims=True))


def rotations(angles: np.ndarray | float) -> np.ndarray:
    """Make [..., 2, 2] matrices that rotate row vectors."""
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([cos, sin, -sin, cos], -1).reshape(*np.shape(angles), 2, 2)


def _add_ground(
    views: list[np.ndarray], photo: np.ndarray, parallax: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Lay part of `photo` as a floor, seen from all round it, below a horizon that rises and tilts."""
    side, centre, size = len(views[0]), rng.uniform(0.3, 0.7, 2), rng.uniform(0.15, 0.5)
    footprint = size * np.array([[-1.0, -0.8], [1.0, -0.8], [0.4, 0.5], [-0.4, 0.5]])
    y, x = (np.indices((side, side)) + 0.5) / side
    horizon, max_angle = rng.uniform(0.1, 0.6), rng.uniform(0.3, np.pi)
    result = []
    for view in views:
        quad = centre + footprint @ rotations(rng.uniform(-max_angle, max_angle))
        below = y > horizon + rng.normal(0, 0.12) + rng.normal(0, 0.2) * (x - 0.5)
        result.append(np.where(below[..., None], warp_elastic(photo, quad, parallax, side, rng), view))
    return result


def add_gloss(view: np.ndarray, std: float, rng: np.random.Generator) -> np.ndarray:
    """Multiply by a smooth, nearly grey random gain."""
    gains = 1 + std * (rng.normal(size=(4, 4, 1)) + 0.2 * rng.normal(size=(4, 4, 3)))
    return cv2.multiply(view, cv2.resize(gains.astype(np.float32), view.shape[:2]), dtype=cv2.CV_8U)


def _cut_out_blob(photo: np.ndarray, radius: float, rng: np.random.Generator) -> np.ndarray:
    """Add an alpha channel that is opaque in a ragged blob about the middle."""
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    outline = radius * rng.uniform(0.6, 1.3, (12, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    alpha = np.zeros(photo.shape[:2], np.uint8)
    cv2.fillPoly(alpha, [((0.5 + outline) * photo.shape[1::-1]).astype(np.int32)], (255,))
    return np.dstack([photo, alpha])


def _composite(view: np.ndarray, rgba: np.ndarray) -> np.ndarray:
    alpha = rgba[..., 3:] / np.float32(255)
    return (view * (1 - alpha) + rgba[..., :3] * alpha + 0.5).astype(np.uint8)
