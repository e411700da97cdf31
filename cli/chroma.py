"""The `chroma` program."""

from .apply import apply
from .doctor import doctor
from .harmonize import harmonize
from .program import make_program, run_program

app = make_program(
    "chroma",
    "Make photos agree in exposure and colour, ready for COLMAP or a splat trainer.",
    {"harmonize": harmonize, "apply": apply, "doctor": doctor},
)


def main() -> None:
    run_program(app)
