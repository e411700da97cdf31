"""Running `chroma`: in this process where that will do, as it is much quicker."""

import subprocess
import sys

from chroma3d.cli.chroma import app
from typer.testing import CliRunner

PROGRAM = [sys.executable, "-m", "chroma3d.cli"]


def chroma(*arguments, expect=0):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result


def refusal(*arguments):
    """The one line of a command that must end with exit code 2."""
    result = chroma(*arguments, "--quiet", expect=2)
    (line,) = result.stderr.splitlines()
    assert result.stdout == ""
    assert line.startswith("error: ")
    return line


def chroma_process(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"} | options
    return subprocess.run([*PROGRAM, *map(str, arguments)], **options)
