"""From consistent frames to training pairs, through the simulated camera.

A scene may first get a look, the same in all its frames, so that the right answer is the reference's
colours and not merely natural ones. Then each frame but the reference is varied on its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from ..isp.camera import simulate_isp
from ..isp.parameters import IspParameters
from ..isp.presets import Preset

LOOK_SHARE = 0.3  # of scenes
STEADY_SCENE_SHARE = 0.15  # no frame is varied: the network must learn to leave good photos alone
STEADY_FRAME_SHARE = 0.02
OUTLIER_SCENE_SHARE, OUTLIER_SHARE = 0.07, 0.3  # most frames are steady, which must not excuse the others
MILD_SHARE = 0.25  # of scenes, for each group of effects
BRACKETED_SHARE, BRACKET_STOPS = 0.1, 2.5  # of scenes: frames may also be this much overexposed
FROM_LOOK_SHARE = 0.5  # of scenes: variations start from the look, not from the photos' own colours

_GROUPS = (
    ("exposure", "digital_gain"),
    ("white_balance", "colour_matrix"),
    ("gamma",),
    ("tone_slopes", "clipping"),
    ("vignetting", "light", "local_tone"),  # last: a look has none of these, as they move with the camera
)
_ABSENT_SHARES = torch.tensor([0.1, 0.15, 0.2, 0.55, 0.55])  # of scenes, for each group
_FACTORS = {"exposure", "digital_gain", "white_balance", "gamma", "tone_slopes"}


@dataclass(frozen=True)
class Variation:
    """For B scenes of N frames and a reference. All of it stays on the CPU."""

    looks: IspParameters  # B
    has_look: Tensor  # [B] bool
    changes: IspParameters  # B * N
    from_look: Tensor  # [B, N] bool

    @classmethod
    def draw(cls, scenes: int, frames: int, preset: Preset, generator: torch.Generator) -> "Variation":
        def uniform(*shape: int) -> Tensor:
            return torch.rand(*shape, generator=generator)

        groups = len(_GROUPS)
        look_strengths = uniform(scenes, groups) * (torch.arange(groups) < groups - 1)
        strengths = ((uniform(scenes, 1, groups) - _ABSENT_SHARES) / MILD_SHARE).clamp(0, 1)
        steady = (uniform(scenes, 1) < STEADY_SCENE_SHARE) | (uniform(scenes, frames) < STEADY_FRAME_SHARE)
        steady |= (uniform(scenes, 1) < OUTLIER_SCENE_SHARE) & (uniform(scenes, frames) > OUTLIER_SHARE)
        strengths = (strengths * ~steady[..., None]).flatten(0, 1)
        changes = IspParameters.draw(scenes * frames, generator, preset)
        stops = BRACKET_STOPS * uniform(scenes, frames) * (uniform(scenes, 1) < BRACKETED_SHARE)
        changes = replace(changes, exposure=changes.exposure * stops.flatten().exp2())
        return cls(
            looks=_weakened(IspParameters.draw(scenes, generator, preset), look_strengths),
            has_look=uniform(scenes) < LOOK_SHARE,
            changes=_weakened(changes, strengths),
            from_look=steady | (uniform(scenes, 1) < FROM_LOOK_SHARE),
        )

    def apply(self, clean: Tensor, scenes: Tensor) -> tuple[Tensor, Tensor]:
        """Vary some of the B scenes: `scenes` [b] names them, and `clean` is [b, 1 + N, S, S, 3] in 0..1.

        Returns the inputs and the targets, both of that shape. The reference is first, and its own target.
        """
        targets, count = clean.clone(), clean.shape[1] - 1
        if len(styled := self.has_look[scenes].nonzero().flatten()):
            looks = _mapped(self.looks, lambda value: value[scenes[styled]].repeat_interleave(1 + count, 0))
            targets[styled] = _retake(clean[styled], looks)
        from_look = self.from_look[scenes].to(clean.device)[..., None, None, None]
        changes = _mapped(self.changes, lambda value: value.unflatten(0, (-1, count))[scenes].flatten(0, 1))
        varied = _retake(torch.where(from_look, targets[:, 1:], clean[:, 1:]), changes)
        return torch.cat([targets[:, :1], varied], 1), targets


def _retake(frames: Tensor, parameters: IspParameters) -> Tensor:
    """[b, n, S, S, 3] to the same, in 8-bit levels as a photo's small copy has them."""
    return simulate_isp(frames.flatten(0, 1), parameters).mul_(255).round_().div_(255).view(frames.shape)


def _weakened(parameters: IspParameters, strengths: Tensor) -> IspParameters:
    """Each group of effects at its [count, groups] strength, from 0 (absent) to 1 (as drawn).

    Noise and JPEG blocks are left out: the network sees photos reduced so far that they have averaged away.
    """
    neutral, changed = IspParameters.neutral(len(strengths)), {}
    for names, strength in zip(_GROUPS, strengths.T, strict=True):
        for name in names:
            value = getattr(parameters, name)
            weight = strength.view(-1, *[1] * (value.ndim - 1))
            changed[name] = value**weight if name in _FACTORS else getattr(neutral, name).lerp(value, weight)
    return replace(neutral, **changed)


def _mapped(parameters: IspParameters, change: Callable[[Tensor], Tensor]) -> IspParameters:
    return IspParameters(*(change(getattr(parameters, field.name)) for field in fields(parameters)))
