"""Saved bilateral grids."""
