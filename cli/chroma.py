"""The `chroma` program."""

from .apply import apply
from .doctor import doctor
from .evaluate_photos import evaluate_photos
from .harmonize import harmonize
from .program import make_program, run_program
from .select_ref import select_ref
from .simulate_isp import simulate_isp
from .train import train

app = make_program(
    "chroma",
    "Make photos agree in exposure and colour, ready for COLMAP or a splat trainer.",
    {
        "harmonize": harmonize,
        "apply": apply,
        "select-ref": select_ref,
        "simulate-isp": simulate_isp,
        "evaluate": evaluate_photos,
        "train": train,
        "doctor": doctor,
    },
)


def main() -> None:
    run_program(app)
