"""Tone curves that are piecewise linear from log to log: the inner loop of the camera response model."""
