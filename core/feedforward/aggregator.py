"""The backbone: DINOv2 encodes each picture, then attention alternates between one view and all of them.

B is a number of scenes, V of views, P of a view's tokens, and C their width.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .architecture import REGISTERS, SPECIAL_TOKENS, Architecture
from .blocks import Block, rotary_turns

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


class ImageEncoder(nn.Module):
    """DINOv2 with registers."""

    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        width, self.grid = sizes.width, sizes.position_grid
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, sizes.patch, stride=sizes.patch)})
        self.cls_token, self.register_tokens = _tokens(1, 1, width), _tokens(1, REGISTERS, width)
        self.pos_embed = _tokens(1, 1 + self.grid**2, width)
        self.register_buffer("mask_token", torch.zeros(1, width))  # in every checkpoint, and never used
        self.blocks = nn.ModuleList(Block(width, sizes.heads, eps=1e-6) for _ in range(sizes.encoder_blocks))
        self.norm = nn.LayerNorm(width, 1e-6)

    def forward(self, pictures: Tensor) -> Tensor:
        """[N, h, w, 3] in 0..1 to [N, patches, C], row by row."""
        standard = (pictures - pictures.new_tensor(MEAN)) / pictures.new_tensor(DEVIATION)
        patches = self.patch_embed["proj"](standard.permute(0, 3, 1, 2))
        patches = (patches + self._positions(*patches.shape[2:])).flatten(2).mT
        special = torch.cat([self.cls_token + self.pos_embed[:, :1], self.register_tokens], 1)
        tokens = torch.cat([special.expand(len(patches), -1, -1), patches], 1)
        for block in self.blocks:
            tokens = block(tokens)
        return self.norm(tokens[:, SPECIAL_TOKENS:])

    def _positions(self, rows: int, columns: int) -> Tensor:  # [1, C, rows, columns]
        table = self.pos_embed[:, 1:].mT.unflatten(2, (self.grid, self.grid))
        if rows == columns == self.grid:
            return table
        return functional.interpolate(table, (rows, columns), mode="bicubic", antialias=True)


class Aggregator(nn.Module):
    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        self.sizes, self.patch_embed = sizes, ImageEncoder(sizes)
        # One set for the reference and one for all other views: nothing else tells the views apart.
        self.camera_token = _tokens(1, 2, 1, sizes.width)
        self.register_token = _tokens(1, 2, REGISTERS, sizes.width)
        self.frame_blocks, self.global_blocks = (
            nn.ModuleList(Block(sizes.width, sizes.heads, head_norms=True) for _ in range(sizes.block_pairs))
            for _ in range(2)
        )

    def forward(self, pictures: Tensor) -> list[Tensor]:
        """[B, V, h, w, 3] in 0..1 to four taps [B, V, P, 2 C]. The cameras are read from the last."""
        sizes, (scenes, views, height, width, _) = self.sizes, pictures.shape
        patches = self.patch_embed(pictures.flatten(0, 1)).unflatten(0, (scenes, views))
        special = torch.cat([self.camera_token, self.register_token], 2)[:, [0] + [1] * (views - 1)]
        tokens = torch.cat([special.expand(scenes, -1, -1, -1), patches], 2)
        rows, columns = height // sizes.patch, width // sizes.patch
        turns = rotary_turns(rows, columns, sizes.width // sizes.heads, tokens.device)
        taps = {}
        for index, (within, across) in enumerate(zip(self.frame_blocks, self.global_blocks, strict=True)):
            alone = within(tokens.flatten(0, 1), turns).view_as(tokens)
            tokens = across(alone.flatten(1, 2), turns).view_as(alone)
            if index in sizes.taps:
                taps[index] = torch.cat([alone, tokens], 3)
        return [taps[index] for index in sizes.taps]


def _tokens(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-0.5, 0.5))
