"""Bilateral-grid slicing: guide, trilinear weights and a 3x4 matrix, in one pass over the pixels."""
