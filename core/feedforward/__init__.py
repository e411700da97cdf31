"""The Wild3R network: AnySplat's structure, which turns unposed pictures into Gaussians in one pass."""
