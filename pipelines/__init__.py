"""The public Python API: one function per command, with its settings and its result.

Only the names in `__all__` are public. Each is imported on first use, so that commands start quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..core.errors import Chroma3dError, InputError

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .apply import ApplyResult, ApplySettings, apply_grids
    from .doctor import Diagnosis, diagnose
    from .harmonize import HarmonizeResult, HarmonizeSettings, harmonize_photos
    from .reconstruct import ReconstructResult, ReconstructSettings, reconstruct_scene
    from .render import RenderResult, RenderSettings, render_scene
    from .select_ref import SelectResult, SelectSettings, select_reference
    from .simulate_isp import SimulateResult, SimulateSettings, simulate_photos
    from .train import TrainResult, TrainSettings, train_network

_MODULES = {
    "apply": ["ApplyResult", "ApplySettings", "apply_grids"],
    "doctor": ["Diagnosis", "diagnose"],
    "harmonize": ["HarmonizeResult", "HarmonizeSettings", "harmonize_photos"],
    "reconstruct": ["ReconstructResult", "ReconstructSettings", "reconstruct_scene"],
    "render": ["RenderResult", "RenderSettings", "render_scene"],
    "select_ref": ["SelectResult", "SelectSettings", "select_reference"],
    "simulate_isp": ["SimulateResult", "SimulateSettings", "simulate_photos"],
    "train": ["TrainResult", "TrainSettings", "train_network"],
}

__all__ = [
    "ApplyResult",
    "ApplySettings",
    "Chroma3dError",
    "Diagnosis",
    "HarmonizeResult",
    "HarmonizeSettings",
    "InputError",
    "ReconstructResult",
    "ReconstructSettings",
    "RenderResult",
    "RenderSettings",
    "SelectResult",
    "SelectSettings",
    "SimulateResult",
    "SimulateSettings",
    "TrainResult",
    "TrainSettings",
    "apply_grids",
    "diagnose",
    "harmonize_photos",
    "reconstruct_scene",
    "render_scene",
    "select_reference",
    "simulate_photos",
    "train_network",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
