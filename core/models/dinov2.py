"""DINOv2, the vision transformer that ranks reference photos and is AnySplat's image encoder.

Oquab et al. 2023, "DINOv2: Learning Robust Visual Features without Supervision",
https://arxiv.org/abs/2304.07193. N is a number of images, and C the width of a token.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..colour import IMAGENET_MEAN, IMAGENET_STD
from ..io.hub import DINOV2, HubTimeouts, ModelUnavailableError, download
from ..io.tensors import TensorFileError, read_tensors
from ..runtime import Workers, thread_limit
from .transformer import TransformerBlock, learned_tokens

_BATCH = 4  # small images, which share one trip of the weights through the cache


@dataclass(frozen=True)
class Dinov2Config:
    """The sizes and the variant of a DINOv2."""

    width: int  # of a token
    heads: int
    depth: int  # blocks
    patch: int  # pixels a side
    position_grid: int  # the side of the learned table of positions, in patches
    registers: int = 0  # extra tokens that stand for no patch
    antialias: bool = False  # in resizing that table; the models with registers were trained so
    gelu: Literal["none", "tanh"] = "none"  # its approximation; the tanh form is within 0.0005


class Dinov2Output(NamedTuple):
    """The tokens after the last layer norm."""

    class_token: Tensor  # [N, C]
    patch_tokens: Tensor  # [N, rows * columns, C], row by row


class Dinov2(nn.Module):
    """A ViT with LayerScale, learned positions and optional registers."""

    def __init__(self, config: Dinov2Config) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, config.patch, stride=config.patch)})
        self.cls_token = learned_tokens(1, 1, width)
        self.register_tokens = learned_tokens(1, config.registers, width)
        self.pos_embed = learned_tokens(1, 1 + config.position_grid**2, width)
        self.register_buffer("mask_token", torch.zeros(1, width))  # in every checkpoint, and never used
        gelu = partial(functional.gelu, approximate=config.gelu)
        self.blocks = nn.ModuleList(
            TransformerBlock(width, config.heads, activation=gelu, eps=1e-6) for _ in range(config.depth)
        )
        self.norm = nn.LayerNorm(width, 1e-6)

    def forward(self, images: Tensor) -> Dinov2Output:
        """Encode images [N, h, w, 3] in 0..1, whose sides are whole patches."""
        patches = self.patch_embed["proj"](imagenet_input(images))
        patches = (patches + self._interpolate_positions(*patches.shape[2:])).flatten(2).mT
        special = torch.cat([self.cls_token + self.pos_embed[:, :1], self.register_tokens], 1)
        tokens = torch.cat([special.expand(len(patches), -1, -1), patches], 1)
        for block in self.blocks:
            tokens = block(tokens)
        return Dinov2Output(self.norm(tokens[:, 0]), self.norm(tokens[:, special.shape[1] :]))

    def _interpolate_positions(self, rows: int, columns: int) -> Tensor:
        """Resize the patches' position embedding to [1, C, rows, columns]."""
        side = self.config.position_grid
        table = self.pos_embed[:, 1:].mT.unflatten(2, (side, side))
        if rows == columns == side:
            return table
        return functional.interpolate(table, (rows, columns), mode="bicubic", antialias=self.config.antialias)


def imagenet_input(images: Tensor) -> Tensor:
    """Standardize [N, h, w, 3] in 0..1 to the [N, 3, h, w] that a network trained on ImageNet expects."""
    mean, deviation = images.new_tensor(IMAGENET_MEAN), images.new_tensor(IMAGENET_STD)
    return ((images - mean) / deviation).permute(0, 3, 1, 2)


def embed_images(
    model: Dinov2, images: Sequence[np.ndarray], side: int, workers: Workers, label: str | None = None
) -> np.ndarray:
    """Describe the central square of each image [h, w, 3] uint8, seen at `side` pixels, by its class token.

    Each batch gets one thread, so the result does not depend on how many there are.

    Returns:
        Unit vectors [N, C].
    """

    @torch.inference_mode()
    def embed(batch: Sequence[np.ndarray]) -> np.ndarray:
        squares = torch.from_numpy(np.stack([_central_square(rgb, side) for rgb in batch])) / 255
        return functional.normalize(model(squares).class_token).numpy()

    batches = [images[start : start + _BATCH] for start in range(0, len(images), _BATCH)]
    with thread_limit(1):
        return np.concatenate(list(workers.map(embed, batches, label)))


def load_dinov2(workers: Workers | None = None) -> Dinov2:
    """Load `facebook/dinov2-small`, downloading it on first use.

    Raises:
        ModelUnavailableError: Soon, if the Hub is slow to answer: callers can do without the model.
    """
    path = download(DINOV2, workers=workers, timeouts=HubTimeouts(answer=3, stall=15))
    try:
        return read_dinov2(path)
    except (TensorFileError, KeyError, RuntimeError) as error:
        raise ModelUnavailableError(f"{path.resolve()} is unreadable: delete it to fetch it again") from error


def read_dinov2(path: Path) -> Dinov2:
    """Read a frozen DINOv2 without registers from a file in the layout of Hugging Face's transformers."""
    tensors = read_tensors(path)
    width, _, patch, _ = tensors["embeddings.patch_embeddings.projection.weight"].shape
    config = Dinov2Config(
        width=width,
        heads=width // 64,
        depth=sum(name.endswith("norm1.bias") for name in tensors),
        patch=patch,
        position_grid=math.isqrt(tensors["embeddings.position_embeddings"].shape[1] - 1),
        gelu="tanh",
    )
    with torch.device("meta"):
        model = Dinov2(config)
    model.load_state_dict(_from_transformers(tensors, config), assign=True)
    return model.requires_grad_(False)


def _from_transformers(tensors: dict[str, Tensor], config: Dinov2Config) -> dict[str, Tensor]:
    """Rename the tensors, and fuse each block's query, key and value."""
    state = {
        "cls_token": tensors["embeddings.cls_token"],
        "mask_token": tensors["embeddings.mask_token"],
        "pos_embed": tensors["embeddings.position_embeddings"],
        "register_tokens": torch.empty(1, 0, config.width),
    }
    layers = {"patch_embed.proj": "embeddings.patch_embeddings.projection", "norm": "layernorm"}
    for index in range(config.depth):
        ours, theirs = f"blocks.{index}", f"encoder.layer.{index}"
        layers |= {f"{ours}.{name}": f"{theirs}.{name}" for name in ("norm1", "norm2", "mlp.fc1", "mlp.fc2")}
        layers[f"{ours}.attn.proj"] = f"{theirs}.attention.output.dense"
        state |= {f"{ours}.ls{n}.gamma": tensors[f"{theirs}.layer_scale{n}.lambda1"] for n in (1, 2)}
        for kind in ("weight", "bias"):
            parts = (f"{theirs}.attention.attention.{part}.{kind}" for part in ("query", "key", "value"))
            state[f"{ours}.attn.qkv.{kind}"] = torch.cat([tensors[part] for part in parts])
    for ours, theirs in layers.items():
        state |= {f"{ours}.{kind}": tensors[f"{theirs}.{kind}"] for kind in ("weight", "bias")}
    return state


def _central_square(rgb: np.ndarray, side: int) -> np.ndarray:
    height, width = rgb.shape[:2]
    short = min(height, width)
    top, left = (height - short) // 2, (width - short) // 2
    return cv2.resize(rgb[top : top + short, left : left + short], (side, side), interpolation=cv2.INTER_AREA)
