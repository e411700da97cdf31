"""LPIPS from torchmetrics, where the `lpips` extra and the network's trained weights can be had."""

import socket
import sys
import threading
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np

from ..devices import choose_device
from ..errors import Chroma3dError

MIN_SIDE = 32  # the networks pool a smaller picture away
MAX_PIXELS = 2_100_000  # Full HD; VGG takes about 3 kB a pixel
_TIMEOUT_SECONDS = 10

Network = Literal["vgg", "alex"]


class NoLpips(Chroma3dError):
    """The message says why, and what would help."""


class Lpips:
    """Threads may share it."""

    def __init__(self, network: Network, device: str) -> None:
        """torchvision fetches the weights at first use, and keeps them in torch's cache."""
        if not (find_spec("torchmetrics") and find_spec("torchvision")):
            raise NoLpips("needs the lpips extra; in the project's folder, run: pip install -e '.[lpips]'")
        self._device, self._lock = choose_device(device), threading.Lock()
        self._metric = _load(network).to(self._device)

    def __call__(self, picture: np.ndarray, truth: np.ndarray) -> float | None:
        """Of two [h, w, 3] float32 pictures in 0..1; None if they are too small or too large."""
        import torch

        height, width, _ = picture.shape
        if min(height, width) < MIN_SIDE or height * width > MAX_PIXELS:
            return None
        pair = (torch.tensor(rgb, device=self._device).permute(2, 0, 1)[None] for rgb in (picture, truth))
        with self._lock, torch.no_grad():
            return float(self._metric(*pair))


def _load(network: Network) -> Any:
    try:
        import torchvision  # noqa: F401 - fails here if it was built for another torch
        from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity
    except (ImportError, RuntimeError, OSError) as error:
        raise NoLpips(f"the lpips extra does not import ({error}); reinstall torch with it") from error
    import torch

    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)  # the download has none of its own
    try:
        with redirect_stdout(sys.stderr):
            return LearnedPerceptualImagePatchSimilarity(net_type=network, normalize=True)
    except (OSError, RuntimeError) as error:
        raise NoLpips(
            f"the {network} network's weights could not be had ({error}); "
            f"go online, or copy {torch.hub.get_dir()} from a machine that has them"
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
