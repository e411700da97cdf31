"""The `wild3r` program."""

from .doctor import doctor
from .program import make_program, run_program

app = make_program(
    "wild3r",
    "The 3D half of chroma3d. This version only checks the machine; see `chroma` for photos.",
    {"doctor": doctor},
)


def main() -> None:
    run_program(app)
