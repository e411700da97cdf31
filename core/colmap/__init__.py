"""COLMAP workspaces and models. Only `model` imports pycolmap."""
