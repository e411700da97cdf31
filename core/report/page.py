"""From a template and its values to one file that needs nothing else."""

import base64
import hashlib
from pathlib import Path
from typing import Any

from ..wording import count

_ASSETS = Path(__file__).with_name("assets")
_MARK = b'<meta name="generator" content="chroma3d">'


def is_report(path: Path) -> bool:
    """Whether a report may replace this file: it is an earlier one, or empty."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return not start or _MARK in start


def render_page(template: str, **values: Any) -> bytes:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"counted": count, "signed": _signed, "percent": _percent, "duration": _duration}
    script, style = ((_ASSETS / name).read_text("utf-8") for name in ("report.js", "report.css"))
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    html = environment.get_template(template).render(
        values, script=script, style=style, script_hash=script_hash
    )
    return html.encode(errors="replace")  # a file's name need not be valid Unicode


def _signed(number: float) -> str:
    return f"{number:+z.2f}".replace("-", "\N{MINUS SIGN}")


def _percent(share: float) -> str:
    return f"{share:.0%}"


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.1f} s"
