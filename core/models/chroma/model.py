"""CHROMA's multi-view bilateral grid transformer.

Shin et al. 2025, https://arxiv.org/abs/2507.15748, section 3.2. The `small` preset adds a least-squares
head, which is ours.

B counts scenes, N each one's frames, J a frame's tokens and C their width. Frames are S x S pixels, and
grids D x H x W.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...colour import LUMA
from ...runtime import Workers, available_memory, thread_limit
from ..transformer import Mlp, PreNormMlp, TransformerBlock, learned_tokens
from .config import ChromaConfig
from .features import build_problem
from .least_squares import FitRound, LeastSquaresHead

# Trained weights depend on both of these.
MAX_LOG_CONFIDENCE = 3.0  # the least expected error is then 0.0025, about what 8 bits hold
RESIDUAL_SCALE = 0.02  # beside a fit the grid head has little left to do, and at full scale only adds noise

Array = TypeVar("Array", Tensor, np.ndarray)


class GridPrediction(NamedTuple, Generic[Array]):
    """A bilateral grid and a confidence grid for each frame."""

    grids: Array  # [..., 12, D, H, W]: affine colour transforms, from the frame to the reference
    confidence: Array  # [..., 1, D, H, W], positive: CONFIDENCE_BETA over the expected error


class ChromaNetwork(nn.Module):
    """Predicts the grids that give frames the appearance of a reference. `init_chroma` makes one to train.

    The encoder alternates frame attention with global attention across frames. The decoder alternates
    frame attention with cross-attention to the reference. Each token then becomes a column of the grid.
    """

    def __init__(self, config: ChromaConfig) -> None:
        super().__init__()
        self.config, width = config, config.width

        def block() -> TransformerBlock:
            return TransformerBlock(
                width,
                config.heads,
                mlp_ratio=config.expansion,
                activation=functional.silu,
                layer_scale=False,
                fused_qkv=False,
            )

        def pairs(count: int, second: str) -> nn.ModuleList:
            return nn.ModuleList(nn.ModuleDict({"frame": block(), second: block()}) for _ in range(count))

        self.patch_embed = nn.Linear(3 * config.patch**2, width)
        self.pos_embed = learned_tokens(config.columns**2, width)
        self.reference_embed = learned_tokens(width)
        self.encoder = pairs(config.encoder_pairs, "global")
        self.decoder = pairs(config.decoder_pairs, "cross")
        self.grid_head = PreNormMlp(width, config.expansion * width, (12 + 1) * config.levels)
        self.least_squares = LeastSquaresHead(config) if config.fits else None

    def forward(self, frames: Tensor, reference: Tensor, *, guarded: bool = False) -> GridPrediction[Tensor]:
        """Predict grids [B, N, ...] for frames [B, N, 3, S, S] and a reference [B, 3, S, S], in 0..1.

        For `guarded`, see `LeastSquaresHead.gate`.
        """
        # Normal equations do not survive half precision.
        with torch.autocast(frames.device.type, enabled=False) if self.least_squares else nullcontext():
            return self._forward(frames.float(), reference.float(), guarded)

    def _forward(self, frames: Tensor, reference: Tensor, guarded: bool) -> GridPrediction[Tensor]:
        config, fit = self.config, self.least_squares
        tokens = self._embed(frames)
        reference_tokens = self._embed(reference[:, None]) + self.reference_embed
        if fit:
            state = fit.start(build_problem(frames, reference, config), len(frames))
            tokens, state = fit.rounds[0](tokens, state)
        tokens, reference_tokens = self._encode(tokens, reference_tokens)
        if fit:
            tokens, state = fit.rounds[1](tokens, state)
        tokens = self._decode(tokens, reference_tokens)
        if fit:
            tokens, state = fit.rounds[2](tokens, state)

        shape = (*frames.shape[:2], -1, config.levels, config.columns, config.columns)
        vertices = self.grid_head(tokens).swapaxes(2, 3).reshape(shape)
        change = vertices[:, :, :12]
        if fit:
            change = RESIDUAL_SCALE * change + fit.grids(state).reshape(shape)
            change = change * fit.gate(state, guarded).reshape(*frames.shape[:2], 1, 1, 1, 1)
        identity = torch.eye(3, 4, device=frames.device).reshape(12, 1, 1, 1)
        log_confidence = MAX_LOG_CONFIDENCE * torch.tanh(vertices[:, :, 12:] / MAX_LOG_CONFIDENCE)
        return GridPrediction(identity + change, log_confidence.exp())

    def _embed(self, images: Tensor) -> Tensor:
        """Turn images [B, N, 3, S, S] into tokens [B, N, J, C]."""
        columns, patch = self.config.columns, self.config.patch
        split = (2 * images - 1).reshape(-1, 3, columns, patch, columns, patch)
        patches = split.moveaxis((2, 4), (1, 2)).reshape(*images.shape[:2], columns**2, -1)
        return self.patch_embed(patches) + self.pos_embed

    def _encode(self, tokens: Tensor, reference_tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the frames' tokens [B, N, J, C] and the reference's [B, J, C]."""
        tokens = torch.cat([reference_tokens, tokens], 1)
        for frame_block, global_block in (pair.children() for pair in self.encoder):
            tokens = frame_block(tokens)
            # Across frames at the same position only, which is linear in J.
            tokens = global_block(tokens.swapaxes(1, 2)).swapaxes(1, 2)
        return tokens[:, 1:], tokens[:, 0]

    def _decode(self, tokens: Tensor, reference_tokens: Tensor) -> Tensor:
        for frame_block, cross_block in (pair.children() for pair in self.decoder):
            tokens = frame_block(tokens)
            tokens = cross_block(tokens.flatten(1, 2), context=reference_tokens).reshape(tokens.shape)
        return tokens

    def predict(
        self, frames: np.ndarray, reference: np.ndarray, *, workers: Workers, group_size: int | None = None
    ) -> GridPrediction[np.ndarray]:
        """Predict grids [N, ...] for any number of float32 frames [N, 3, S, S], and a reference [3, S, S].

        Frames go through in groups, by default the largest that are useful and fit half the memory. They are
        dealt out in a fixed shuffle, so each group is a fair sample of the collection, and no stretch of a
        sequence, nor any camera of a rig, comes out different from the next.
        """
        config, device = self.config, self.pos_embed.device
        memory = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()
        capacity = max(memory // 2 // config.bytes_per_frame, 1)
        group_size = group_size or min(capacity, config.max_group_size)
        groups = -(-len(frames) // group_size)
        groups += groups % 2 if 1 < groups < len(frames) else 0  # cores come in pairs
        shuffled = np.random.default_rng(0).permutation(len(frames))
        shape = (config.levels, config.columns, config.columns)
        grids, confidence = (np.empty((len(frames), channels, *shape), np.float32) for channels in (12, 1))

        def fill_group(index: int) -> int:
            group = np.sort(shuffled[index::groups])
            grids[group], confidence[group] = self.predict_group(frames[group], reference)
            return len(group)

        # A fit's matrices are too small to share out among threads, so its groups run side by side.
        each = workers.at_most(max(capacity // group_size, 1)).map if config.fits else map
        with (
            thread_limit(1 if config.fits else workers.threads),
            workers.progress(len(frames), "Predicting") as bar,
        ):
            for count in each(fill_group, range(groups)):
                bar.update(count)
        return GridPrediction(grids, confidence)

    @torch.inference_mode()
    def predict_group(self, frames: np.ndarray, reference: np.ndarray) -> GridPrediction[np.ndarray]:
        """Do as `predict` does, in one pass."""
        inputs = (torch.tensor(images[None], device=self.pos_embed.device) for images in (frames, reference))
        grids, confidence = (part[0].cpu().numpy() for part in self(*inputs, guarded=True))
        return GridPrediction(np.stack(list(map(keep_tones_in_order, grids, frames))), confidence)


def keep_tones_in_order(grid: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Shift a grid's offsets so that no channel of a grey ramp falls, going out from the frame's mean level.

    No loss reaches the levels that a frame [3, S, S] leaves empty, and under a dark frame's gain they can
    stray to black. The full-size photo may have highlights there.
    """
    matrices = grid.reshape(3, 4, *grid.shape[1:]).copy()
    levels = np.linspace(0, 1, grid.shape[1], dtype=np.float32)
    ramp = matrices[:, :3].sum(axis=1) * levels[:, None, None] + matrices[:, 3]  # [3, D, H, W]
    start = abs(levels - LUMA @ frame.mean(axis=(1, 2))).argmin()
    for outwards, bound in ((slice(start, None), np.maximum), (slice(start, None, -1), np.minimum)):
        matrices[:, 3, outwards] += bound.accumulate(ramp[:, outwards], axis=1) - ramp[:, outwards]
    return matrices.reshape(grid.shape)


def init_chroma(config: ChromaConfig) -> ChromaNetwork:
    """Make a network to train, with torch's global generator. It predicts the identity with confidence 1."""
    with torch.device("meta"):
        network = ChromaNetwork(config)
    values = {name: _initial_value(name, p.shape) for name, p in stored_parameters(network).items()}
    assign_stored(network, values)
    return network


def _initial_value(name: str, shape: torch.Size) -> Tensor:
    if name.endswith("/gain"):
        return torch.ones(shape)
    if name.endswith(("/bias", "/opening", "head/out/weight")):
        return torch.zeros(shape)
    return torch.randn(shape) * (0.5 * shape[1] ** -0.5 if name.endswith("/weight") else 0.1)


def stored_parameters(network: ChromaNetwork) -> dict[str, nn.Parameter]:
    """List the parameters under the names that files give them.

    The order is part of the format too: a training run numbers its optimizer's state by it.
    """
    stored = {}
    for name, part in _stored_parts(network):
        if isinstance(part, nn.Parameter):
            stored[name] = part
        elif isinstance(part, nn.LayerNorm):
            stored |= {f"{name}/gain": part.weight, f"{name}/bias": part.bias}
        else:
            stored |= {f"{name}/{kind}": parameter for kind, parameter in part.named_parameters()}
    return stored


def assign_stored(network: ChromaNetwork, values: dict[str, Tensor]) -> None:
    """Make `values`, which have the names of `stored_parameters`, the network's parameters."""
    names = {parameter: name for name, parameter in network.named_parameters()}
    state = {names[parameter]: values[name] for name, parameter in stored_parameters(network).items()}
    network.load_state_dict(state, assign=True)


def _stored_parts(network: ChromaNetwork) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
    def mlp(name: str, norm: nn.Module, layers: Mlp) -> list[tuple[str, nn.Module]]:
        return [(f"{name}/norm", norm), (f"{name}/in", layers.fc1), (f"{name}/out", layers.fc2)]

    yield "positions", network.pos_embed
    yield "reference", network.reference_embed
    yield "patches", network.patch_embed
    for path, block in network.named_modules():
        if isinstance(block, TransformerBlock):
            at = path.replace(".", "/")  # such as encoder/0/frame
            yield f"{at}/norm", block.norm1
            yield from mlp(f"{at}/mlp", block.norm2, block.mlp)
            yield f"{at}/query", block.attn.q
            yield f"{at}/key", block.attn.k
            yield f"{at}/value", block.attn.v
            yield f"{at}/out", block.attn.proj
    yield from mlp("head", network.grid_head.norm, network.grid_head.mlp)
    if not (fit := network.least_squares):
        return
    yield "fit/opening", fit.output_scale
    yield "fit/patches", fit.patch_embed
    yield "fit/frame", fit.frame_embed
    yield "fit/differences", fit.difference_embed
    yield from mlp("fit/need/head", fit.gate_head.norm, fit.gate_head.mlp)
    rounds = cast(Sequence[FitRound], fit.rounds)
    for index, step in enumerate(rounds):
        if attention := step.colour_attention:
            yield f"fit/{index}/sharpness/head/out", attention.bandwidth_head
            yield f"fit/{index}/materials", attention.proj
            yield f"fit/{index}/kinship/head/out", attention.weight_head
    for index, step in enumerate(rounds):
        yield f"fit/{index}/norm", step.norm
        yield f"fit/{index}/read", step.from_tokens
        yield from mlp(f"fit/{index}/patches", step.patch_mlp.norm, step.patch_mlp.mlp)
        yield f"fit/{index}/pool", step.pool
        yield f"fit/{index}/belief/head/out", step.weight_head
        yield from mlp(f"fit/{index}/prior/head", step.prior_head.norm, step.prior_head.mlp)
        yield f"fit/{index}/residuals", step.residual_embed
        yield f"fit/{index}/solution", step.solution_embed
        yield f"fit/{index}/collection", step.collection_embed
        yield f"fit/{index}/write", step.to_tokens
