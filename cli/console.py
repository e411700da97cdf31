"""Results to stdout, everything else to stderr. Lines are plain text, never wrapped or read as markup."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import typer

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f]")


def line(text: str) -> None:
    typer.echo(one_line(text))


def note(text: str) -> None:
    typer.echo(f"{typer.style('note:', fg='yellow')} {one_line(text)}", err=True)


def error(text: str) -> None:
    typer.echo(f"{typer.style('error:', fg='red', bold=True)} {one_line(text)}", err=True)


def print_json(result: Any) -> None:
    """`result` is a dataclass."""
    typer.echo(json.dumps(asdict(result), indent=2, default=os.fspath))


def finish(result: Any, summary: Iterable[str], *, as_json: bool, quiet: bool) -> None:
    """End a command whose result has `notes` and `failures`. Any failure makes the exit code 1."""
    if not quiet:
        for text in result.notes:
            note(text)
    for failure in result.failures:
        error(failure.message)
    if as_json:
        print_json(result)
    elif not quiet:
        for text in summary:
            line(text)
    if result.failures:
        raise typer.Exit(1)


def one_line(text: str) -> str:
    """A file's name may hold a line break."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
