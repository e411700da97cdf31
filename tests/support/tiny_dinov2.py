"""Weights in the layout of the published DINOv2 files, small and seeded."""

import numpy as np
from safetensors.numpy import save

WIDTH, LAYERS, TRAINED_ROWS = 128, 2, 16


def tiny_weights(seed=0):
    """The bytes of a safetensors file."""
    layers = {"embeddings.patch_embeddings.projection": (WIDTH, 3, 14, 14), "layernorm": (WIDTH,)}
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.mask_token": (1, WIDTH),
        "embeddings.position_embeddings": (1, 1 + TRAINED_ROWS**2, WIDTH),
    }
    for at in (f"encoder.layer.{layer}" for layer in range(LAYERS)):
        for part in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{at}.attention.{part}"] = (WIDTH, WIDTH)
        layers |= {f"{at}.mlp.fc1": (4 * WIDTH, WIDTH), f"{at}.mlp.fc2": (WIDTH, 4 * WIDTH)}
        layers |= {f"{at}.norm{n}": (WIDTH,) for n in (1, 2)}
        shapes |= {f"{at}.layer_scale{n}.lambda1": (WIDTH,) for n in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}

    rng = np.random.default_rng(seed)
    weights = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    for name in weights:
        if name.endswith(("lambda1", "norm.weight", "norm1.weight", "norm2.weight")):
            weights[name] += 1
    weights["layernorm.bias"] += 2  # so that it finds all photos fairly alike
    return save(weights, {"format": "pt"})
