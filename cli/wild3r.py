"""The `wild3r` program."""

from .doctor import doctor
from .program import make_program, run_program
from .reconstruct import reconstruct
from .render import render

app = make_program(
    "wild3r",
    "Turn photos into a Gaussian-splat scene, and draw it in any photo's look.",
    {"reconstruct": reconstruct, "render": render, "doctor": doctor},
)


def main() -> None:
    run_program(app)
