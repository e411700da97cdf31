"""Training CHROMA's network: the losses of equations 4 to 7, and their trainer.

Shin et al. 2025, https://arxiv.org/abs/2507.15748. The equations' sums are taken as means, so that a weight
suits any size. B is a number of scenes, N of frames besides a scene's reference, and S the side of a frame.
A bilateral grid is [12, D, H, W], and its confidence grid [1, D, H, W].
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...kernels.rasterize.interface import SH_DC, Rendering
from ...kernels.rasterize.render import rasterize
from ...kernels.slicing.autograd import slice_grid
from ..datasets.augmentation import IspAugmentationConfig
from ..datasets.captures import PhotoSequence
from ..datasets.depth import RgbdViews
from ..datasets.sampling import ChromaBatch, ChromaSampler, ChromaSamplerConfig, Corpus, TrainingData
from ..geometry import unproject_batch
from ..harmonize.isp import IspPreset
from ..models.anysplat.model import AnySplat
from ..models.chroma.config import CONFIDENCE_BETA
from ..models.chroma.model import ChromaNetwork, stored_parameters
from ..models.chroma.weights import save_network
from ..models.perceptual import LPIPS
from ..splats import Splats
from .distributed import DistributedContext
from .loop import TrainConfig, Trainer, ValidationBatch, ValidationConfig, adamw_groups
from .run import weights_digest
from .soap import Soap


@dataclass(frozen=True, kw_only=True)
class ChromaTrainConfig(TrainConfig, ChromaSamplerConfig):
    """The schedule, the batches, and the weights of the losses."""

    network: str = "small"  # the preset of its sizes, if it starts untrained
    soap: bool = False  # whether SOAP takes AdamW's place
    warm_up: float = 0.03
    max_grad_norm: float = 1.0
    validation: ValidationConfig = field(default=ValidationConfig(batches=16, scenes=4, views=5))
    tv_weight: float = 0.5  # lambda_tv of eq. 7
    rendering_weight: float = 0.1  # lambda_ss of eq. 7
    lpips_crop: float = 1.0  # the share of a frame's side that LPIPS sees, which costs a CPU most


CHROMA_TRAIN_PRESETS = {
    "paper": ChromaTrainConfig(
        network="paper",
        steps=70_000,
        batch=1,
        frames=(4, 24),
        learning_rate=1e-4,
        weight_decay=0.05,
        isp=IspPreset.PAPER,
        single_share=0.2,
        unpaired_share=0.5,
    ),
    "small": ChromaTrainConfig(
        steps=3200,
        batch=3,
        frames=(2, 9),
        learning_rate=3e-3,
        weight_decay=0.01,
        isp=IspPreset.CAMERA,
        single_share=0.85,
        unpaired_share=0.1,
        report_every=400,
        tv_weight=0.1,
    ),
    # The second stage of the weights that ship.
    "refine": ChromaTrainConfig(
        steps=5600,
        batch=4,
        frames=(2, 9),
        soap=True,
        learning_rate=1.5e-3,
        max_grad_norm=0.15,
        weight_decay=0.01,
        isp=IspPreset.CAMERA,
        single_share=0.93,
        unpaired_share=0.03,
        landmark_share=0.35,
        colour_augmentation=IspAugmentationConfig(
            outlier_share=0.1,
            metered_share=0.5,
            cast_share=0.15,
            vivid_share=0.4,
            ramp_share=0.25,
            filmic_share=0.3,
            bright_share=0.08,
        ),
        report_every=500,
        tv_weight=0.1,
        rendering_weight=0.3,
        lpips_crop=0.5,
    ),
}

# The fields of the config that `run.json` records.
_JOB_FIELDS = (
    *("steps", "batch", "frames", "learning_rate", "warm_up", "weight_decay"),
    *("isp", "single_share", "unpaired_share", "tv_weight", "rendering_weight"),
)


class ChromaTrainer(Trainer[ChromaNetwork, ChromaTrainConfig, ChromaBatch]):
    """Trains the network to undo the simulated ISP, and with `rendering_loss` to make real captures agree."""

    def __init__(
        self,
        model: ChromaNetwork,
        config: ChromaTrainConfig,
        context: DistributedContext,
        rendering_loss: "RenderingLoss | None" = None,
        held_out: Corpus | None = None,
    ) -> None:
        super().__init__(model, config, context)
        self.rendering_loss, self.held_out = rendering_loss, held_out
        if config.soap:
            self.optimizer = Soap(self.parameter_groups())

    def parameter_groups(self) -> list[dict[str, Any]]:
        return adamw_groups(self.weights().values(), self.config.weight_decay)

    def losses(self, batch: ChromaBatch) -> dict[str, Tensor]:
        """Compute eq. 7, and its terms before their weights."""
        inputs, targets = batch.pairs(self.context.device)
        grids, confidence_grids = _predict(self.parallel_model, inputs)
        frames = inputs[:, 1:].contiguous()
        corrected, confidence = slice_frames(grids, frames), slice_frames(confidence_grids, frames)
        # Unpaired scenes are masked, not skipped, so that every weight has a gradient in every process.
        weights = 1 - (1 - self.config.sky_weight) * batch.skies(frames.device)[:, 1:]
        supervised = (
            confidence_loss(corrected, targets[:, 1:], confidence, weights) * batch.paired(frames.device)
        ).mean()
        tv, rendering = tv_loss(grids).mean(), grids.new_zeros(())
        for example, reference, colours in zip(batch.examples, inputs[:, 0], corrected, strict=True):
            if self.rendering_loss and example.views:
                rendering = rendering + self.rendering_loss(example.views, reference, colours) / len(inputs)
        total = supervised + self.config.tv_weight * tv + self.config.rendering_weight * rendering
        return {"total": total, "confidence": supervised, "total_variation": tv, "rendering": rendering}

    def validation_batches(self) -> Iterator[ValidationBatch]:
        """Correct held-out frames. A row shows the reference, an input, its result, target and confidence."""
        if not (self.held_out and self.context.is_main):
            return
        validation = self.config.validation
        config = replace(self.config, batch=validation.scenes, frames=(validation.views, validation.views))
        sampler = ChromaSampler(self.held_out, config, self.model.config.side, validation.seed)
        for index in range(validation.batches):
            inputs, targets = sampler[index].pairs(self.context.device)
            grids, confidence_grids = _predict(self.model, inputs)
            corrected = slice_frames(grids, inputs[:, 1:])
            confidence = slice_frames(confidence_grids[:1, :1], inputs[:1, 1:2])[0, 0]
            grey = (confidence / confidence.max()).expand(-1, -1, 3)
            tiles = [*inputs[0, :2], corrected[0, 0], targets[0, 1], grey]
            yield ValidationBatch(
                inputs[:, 1:].flatten(0, 1), corrected.flatten(0, 1), targets[:, 1:].flatten(0, 1), tiles
            )

    def weights(self) -> dict[str, nn.Parameter]:
        return stored_parameters(self.model)

    def save_weights(self, path: Path, weights: Mapping[str, Tensor]) -> None:
        save_network(path, self.model)  # which is never sharded


def autocast_dtype(device: torch.device) -> torch.dtype:
    """Choose bfloat16 where a GPU has it in hardware. On most CPUs it is far slower than float32."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def _predict(model: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Predict float32 grids and confidence grids for [B, 1 + N, S, S, 3], each scene's reference first."""
    planes, is_half = inputs.movedim(-1, 2), autocast_dtype(inputs.device) == torch.bfloat16
    with torch.autocast(inputs.device.type, torch.bfloat16, enabled=is_half):
        prediction = model(planes[:, 1:], planes[:, 0])
    return prediction.grids.float(), prediction.confidence.float()


def slice_frames(grids: Tensor, frames: Tensor) -> Tensor:
    """Slice [B, N, 12 or 1, D, H, W] grids at [B, N, S, S, 3] frames (eq. 1), giving [B, N, S, S, 3 or 1]."""
    return slice_grid(grids.flatten(0, 1), frames.flatten(0, 1)).unflatten(0, frames.shape[:2])


def confidence_loss(
    corrected: Tensor, targets: Tensor, confidence: Tensor, weights: Tensor | float = 1
) -> Tensor:
    """Compute each scene's confidence-weighted L1 loss (eq. 4), [B].

    The colours are [B, N, S, S, 3], and the confidences [B, N, S, S, 1] and positive, as are the
    pixels' `weights`.
    """
    error = (corrected - targets).abs().mean(-1, keepdim=True)
    return (weights * (confidence * error - CONFIDENCE_BETA * confidence.log())).flatten(1).mean(1)


def tv_loss(grids: Tensor) -> Tensor:
    """Compute each scene's total variation (eq. 5), [B], from [B, N, 12, D, H, W] grids."""
    differences = [grids.diff(dim=axis) for axis in (3, 4, 5) if grids.shape[axis] > 1]
    return sum((each.square().flatten(1).mean(1) for each in differences), grids.new_zeros(len(grids)))


@dataclass(frozen=True)
class RenderingLoss:
    """The self-supervised loss (eq. 6): corrected frames, seen from the reference's camera, should match it.

    The paper asks for a perceptual distance in VGG's features, for which LPIPS serves. Its features are
    normalized, so it is slow to notice a wrong exposure, and an L1 term is added for that.
    """

    lpips: LPIPS
    device: torch.device  # the rasterizer's, which is the CPU where gsplat cannot run
    network: AnySplat | None = None  # the paper's frozen h_theta; without it, the views' own depth is used
    l1_weight: float = 1.0  # beside LPIPS; 0 is the paper's form
    lpips_crop: float = 1.0  # the share of the side, about the middle, that LPIPS sees

    def __call__(self, views: RgbdViews, reference: Tensor, corrected: Tensor) -> Tensor:
        """Compute the scalar loss from the first view's [S, S, 3] colours and the others' [N, S, S, 3]."""
        if self.network:
            rendering = render_with_network(
                self.network, torch.cat([reference[None], corrected]), self.device
            )
        else:
            rendering = render_from_rgbd(views, corrected.to(self.device))
        target = _blur_like_splatting(reference)
        rgb, alpha = rendering.rgb.to(target), rendering.alpha.to(target)
        # What no other view sees is filled from the reference, and so costs nothing.
        image = rgb + (1 - alpha[..., None]) * target
        margin = round(len(target) * (1 - self.lpips_crop) / 2)
        middle = slice(margin, len(target) - margin)
        perceptual = self.lpips(image[None, middle, middle], target[None, middle, middle])[0]
        return perceptual + self.l1_weight * functional.l1_loss(image, target)


def render_with_network(network: AnySplat, frames: Tensor, device: torch.device) -> Rendering:
    """Predict Gaussians from [1 + N, S, S, 3] frames, and render all but the first's at the first's camera.

    Gradients reach the frames through the Gaussians' colours, shapes and means, and through the cameras.
    """
    output = network(_resize(frames.clamp(0, 1), network.config.side)[None])
    cameras = output.cameras()
    splats = network.splats(output, cameras, views=slice(1, None)).to(device)
    rendering = rasterize(splats, cameras.unbind()[0])  # at the size that the Gaussians were made for
    layers = torch.cat([rendering.rgb, rendering.alpha[..., None], rendering.depth[..., None]], 2)
    small = _resize(layers[None], frames.shape[1])[0]
    return Rendering(small[..., :3], small[..., 3], small[..., 4])


def render_from_rgbd(
    views: RgbdViews, colours: Tensor, scale: float = 0.5, opacity: float = 0.3
) -> Rendering:
    """Make a Gaussian of each pixel of all views but the first, and render them at the first's camera.

    Args:
        colours: [N, S, S, 3], in place of those views' own.
        scale: A Gaussian's standard deviation, in pixels of its view: the least that leaves no holes.
        opacity: So low that one view covers two thirds of a pixel, and those behind it get gradients too.
    """
    depth, intrinsics, poses = (
        tensor[1:].to(colours.device) for tensor in (views.depth, views.intrinsics, views.world_to_camera)
    )
    known = depth > 0
    focal = intrinsics[:, :2].prod(1).sqrt()
    scales = (scale * depth / focal[:, None, None])[known]
    splats = Splats(
        means=unproject_batch(depth, intrinsics, poses)[known],
        quats_wxyz=scales.new_tensor([1, 0, 0, 0]).repeat(len(scales), 1),
        log_scales=scales.log()[:, None].repeat(1, 3),
        opacity_logits=torch.full_like(scales, opacity).logit(),
        sh_dc=(colours[known] - 0.5) / SH_DC,
        sh_rest=scales.new_zeros(len(scales), 0, 3),
    )
    return rasterize(splats, views.camera(0))


def _blur_like_splatting(image: Tensor) -> Tensor:
    """Blur [S, S, 3] by a 3 x 3 binomial filter. Against a sharp target, more contrast would pay."""
    padded = functional.pad(image.permute(2, 0, 1), (1, 1, 1, 1), mode="replicate")
    return functional.avg_pool2d(functional.avg_pool2d(padded, 2, stride=1), 2, stride=1).permute(1, 2, 0)


def _resize(squares: Tensor, side: int) -> Tensor:
    """Resize [n, s, s, channels] with antialiasing."""
    planes = functional.interpolate(
        squares.permute(0, 3, 1, 2), (side, side), mode="bilinear", antialias=True
    )
    return planes.permute(0, 2, 3, 1)


def chroma_job(
    config: ChromaTrainConfig,
    model: ChromaNetwork,
    data: TrainingData,
    rendering_loss: RenderingLoss | None,
    *,
    seed: int,
    pretrained: bool,
) -> dict[str, Any]:
    """List all that decides a run's result. Photos count by name, so the data may move between machines."""

    def digest(scenes: Sequence[PhotoSequence]) -> str:
        return hashlib.sha256(json.dumps([(s.name, s.photos) for s in scenes]).encode()).hexdigest()

    geometry = rendering_loss.network if rendering_loss else None
    job = {name: getattr(config, name) for name in _JOB_FIELDS} | {
        "architecture": asdict(model.config),
        "weights": weights_digest(stored_parameters(model)) if pretrained else None,
        "seed": seed,
        "scenes": digest(data.paired.scenes),
        "singles": digest(data.paired.singles),
        "unpaired": digest(data.unpaired) if rendering_loss else None,
        "features": Path(config.features).name if rendering_loss else None,
        "geometry": weights_digest(geometry.state_dict()) if geometry else None,
    }
    # These keys are absent unless they apply, so that runs stored without them still resume.
    if config.soap:
        job["optimizer"] = "soap"
    if streets := [street.manifest.model_dump() for street in data.paired.streets]:
        job["streets"] = hashlib.sha256(json.dumps(streets).encode()).hexdigest()
    return job
