"""Describe the commands and the Python API from the code: `.venv/bin/python tools/interface.py`.

Writes docs/commands.md, and adds whatever is new to the list of what programs may rely on. Nothing is ever
taken off that list, and a test fails if the code no longer offers a line of it.
"""

import dataclasses
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import typer.main
from chroma3d import pipelines
from chroma3d.cli import chroma, wild3r
from pydantic import BaseModel

ROOT = Path(__file__).parent.parent
REFERENCE, PROMISED = ROOT / "docs/commands.md", ROOT / "tests/pipelines/promised.txt"


def commands() -> Iterator[tuple[str, Any]]:
    for app in (chroma.app, wild3r.app):
        for name, command in typer.main.get_group(app).commands.items():
            yield f"{app.info.name} {name}", command


def reference() -> str:
    lines = ["# Commands", "", "`tools/interface.py` writes this page from each command's `--help`."]
    for title, command in commands():
        lines += ["", f"## `{title}`", "", command.help.partition("\n")[0], ""]
        lines += ["| Argument | Meaning | Default |", "|---|---|---|"]
        for parameter in command.params:
            usage = " ".join(filter(None, [", ".join(_flags(parameter)), parameter.metavar]))
            default = "required" if parameter.required else parameter.default
            cells = f"`{usage}`", parameter.help or "", "" if default is None or default is False else default
            lines.append("| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def offered() -> set[str]:
    """One line for each thing that a script can depend on."""
    return {*_command_lines(), *(line for name in pipelines.__all__ for line in _python_lines(name))}


def _command_lines() -> Iterator[str]:
    for title, command in commands():
        yield title
        hints = get_type_hints(inspect.unwrap(command.callback))
        for place, parameter in enumerate(command.params, 1):
            for name in _flags(parameter) or [f"argument {place}"]:
                yield _promise(f"{title} {name}", optional=not parameter.required)
                yield from (f"{title} {name} {choice}" for choice in _choices(hints[parameter.name]))


def _flags(parameter: Any) -> list[str]:
    return [name for name in parameter.opts if name.startswith("-")]


def _choices(hint: Any) -> list[Any]:
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [choice for part in get_args(hint) for choice in _choices(part)]


def _python_lines(name: str) -> Iterator[str]:
    thing = getattr(pipelines, name)
    yield name
    if inspect.isfunction(thing):
        for place, parameter in enumerate(inspect.signature(thing).parameters.values(), 1):
            where = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {place}"
            yield _promise(f"{name}({parameter.name}{where})", parameter.default is not parameter.empty)
        yield from _fields(f"{name}()", inspect.signature(thing).return_annotation)
    elif issubclass(thing, BaseModel):
        for field, value in thing.model_fields.items():
            yield _promise(f"{name}.{field}", optional=not value.is_required())
            yield from (f"{name}.{field} {choice}" for choice in _choices(value.annotation))


def _fields(path: str, hint: Any) -> Iterator[str]:
    """All that a result holds, however deep: these are the keys of `--json` too."""
    if dataclasses.is_dataclass(hint):
        for field, inner in get_type_hints(hint).items():
            yield f"{path}.{field}"
            yield from _fields(f"{path}.{field}", inner)
    for part in get_args(hint):
        yield from _fields(path, part)


def _promise(name: str, optional: bool) -> str:
    return f"{name} is optional" if optional else name


def is_kept(line: str, now: set[str]) -> bool:
    """What was required may become optional, but not the reverse."""
    return line in now or f"{line} is optional" in now


if __name__ == "__main__":
    REFERENCE.write_text(reference(), encoding="utf-8")
    promised = offered().union(PROMISED.read_text(encoding="utf-8").splitlines())
    PROMISED.write_text("\n".join(sorted(promised)) + "\n", encoding="utf-8")
