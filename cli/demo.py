"""`python -m chroma3d.cli.demo`, which `make demo` runs. Not a public command."""

from pathlib import Path

from ..core.errors import Chroma3dError
from ..pipelines.demo import run_demo
from . import console


def main() -> None:
    try:
        result = run_demo(Path("demo"), progress=True)
    except Chroma3dError as error:
        console.error(str(error))
        raise SystemExit(1) from None
    console.line(
        f"Drew photos that disagree in {result.photos}, and harmonized them into {result.harmonized}"
    )
    console.line(
        f"PSNR against the true scene: {result.psnr_before:.1f} dB before, {result.psnr_after:.1f} dB after"
    )
    console.line(f"Open {result.picture}")


if __name__ == "__main__":
    main()
