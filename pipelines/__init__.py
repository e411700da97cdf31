"""The public Python API: one function per command, with its settings and its result.

Only the names in `__all__` are public. Each is imported on first use, so that commands start quickly.
"""
# ruff: noqa: F401  (the imports are for editors and type checkers)

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..core.errors import Chroma3dError, InputError

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .agreement import AgreementResult, AgreementSettings, measure_agreement
    from .apply import ApplyResult, ApplySettings, apply_grids
    from .building import ReconstructSettings
    from .city import CityExportResult, CityResult, CitySettings, export_city_scene, generate_city
    from .compare import CompareSettings, compare_pictures
    from .doctor import Diagnosis, diagnose
    from .experiment import HarmonizingSettings, evaluate_harmonizing
    from .export import ExportResult, ExportSettings, export_scene
    from .fine_tune import FeedforwardTrainResult, FeedforwardTrainSettings, train_feedforward
    from .harmonize import HarmonizeResult, HarmonizeSettings, harmonize_photos
    from .protocol import ProtocolSettings, evaluate_reconstruction
    from .reconstruct import ReconstructResult, reconstruct_scene
    from .render import RenderResult, RenderSettings, render_scene
    from .scoring import ScoreResult
    from .select_ref import SelectResult, SelectSettings, select_reference
    from .simulate_isp import SimulateResult, SimulateSettings, simulate_photos
    from .train import TrainResult, TrainSettings, train_network
    from .view import ViewResult, ViewSettings, view_scene

_MODULES = {
    "agreement": ["AgreementResult", "AgreementSettings", "measure_agreement"],
    "apply": ["ApplyResult", "ApplySettings", "apply_grids"],
    "building": ["ReconstructSettings"],
    "city": ["CityExportResult", "CityResult", "CitySettings", "export_city_scene", "generate_city"],
    "compare": ["CompareSettings", "compare_pictures"],
    "doctor": ["Diagnosis", "diagnose"],
    "experiment": ["HarmonizingSettings", "evaluate_harmonizing"],
    "export": ["ExportResult", "ExportSettings", "export_scene"],
    "fine_tune": ["FeedforwardTrainResult", "FeedforwardTrainSettings", "train_feedforward"],
    "harmonize": ["HarmonizeResult", "HarmonizeSettings", "harmonize_photos"],
    "protocol": ["ProtocolSettings", "evaluate_reconstruction"],
    "reconstruct": ["ReconstructResult", "reconstruct_scene"],
    "render": ["RenderResult", "RenderSettings", "render_scene"],
    "scoring": ["ScoreResult"],
    "select_ref": ["SelectResult", "SelectSettings", "select_reference"],
    "simulate_isp": ["SimulateResult", "SimulateSettings", "simulate_photos"],
    "train": ["TrainResult", "TrainSettings", "train_network"],
    "view": ["ViewResult", "ViewSettings", "view_scene"],
}

__all__ = ["Chroma3dError", "InputError", *(name for names in _MODULES.values() for name in names)]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
