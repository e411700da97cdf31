"""A Gaussian-splat scene: what it holds, and how it is stored."""
