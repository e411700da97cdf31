"""The `wild3r` program."""

from .doctor import doctor
from .evaluate_scene import evaluate_scene
from .export import export
from .generate_city import generate_city
from .program import make_program, run_program
from .reconstruct import reconstruct
from .render import render
from .train_feedforward import train_feedforward
from .view import view

app = make_program(
    "wild3r",
    "Turn photos into a Gaussian-splat scene, and draw it in any photo's look.",
    {
        "reconstruct": reconstruct,
        "render": render,
        "view": view,
        "export": export,
        "evaluate": evaluate_scene,
        "generate-city": generate_city,
        "train": train_feedforward,
        "doctor": doctor,
    },
)


def main() -> None:
    run_program(app)
