"""Choosing between the CPU and a GPU, and saying why."""

from typing import Literal

from .errors import InputError


def why_no_cuda() -> str | None:
    """None if torch can use a GPU. Imports torch, which takes seconds."""
    import torch

    if torch.cuda.is_available():
        return None
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    return f"torch {torch.__version__} finds no NVIDIA GPU with a driver for CUDA {torch.version.cuda}"


def choose_device(wanted: str) -> Literal["cpu", "cuda"]:
    """Resolve `auto`, `cpu` or `cuda`. Only `cpu` avoids importing torch."""
    if wanted == "cpu":
        return "cpu"
    reason = why_no_cuda()
    if reason and wanted == "cuda":
        raise InputError(f"--device cuda: {reason}")
    return "cpu" if reason else "cuda"


def network_device(wanted: str) -> tuple[Literal["cpu", "cuda"], str]:
    """For a pass that needs no gsplat, and why. With no GPU, even `cuda` is the CPU."""
    reason = "the CPU was asked for" if wanted == "cpu" else why_no_cuda()
    return ("cpu", reason) if reason else ("cuda", "torch finds a GPU")


def slicing_device(wanted: str) -> Literal["cpu", "cuda"]:
    """Only on request a GPU: decoding and encoding set the pace, and importing torch would add seconds."""
    if wanted != "cuda":
        return "cpu"
    return choose_device(wanted)
