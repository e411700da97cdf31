"""What both programs share: `--version`, and one line with an exit code for whatever goes wrong."""

import io
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Annotated, Any

import typer

from ..core.errors import Chroma3dError, InputError
from ..pipelines import __version__
from . import console

_INTERRUPTED = 130


def make_program(name: str, help: str, commands: dict[str, Callable[..., None]]) -> typer.Typer:
    app = typer.Typer(
        name=name,
        help=help,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Rich would double the time that --help takes
        context_settings={"help_option_names": ["--help", "-h"]},
    )

    def show_version(wanted: bool) -> None:
        if wanted:
            console.line(f"{name} {__version__}")
            raise typer.Exit

    @app.callback()
    def options(
        version: Annotated[
            bool, typer.Option("--version", callback=show_version, is_eager=True, help="Show the version.")
        ] = False,
    ) -> None:
        pass

    for command_name, command in commands.items():
        app.command(command_name)(_with_plain_errors(command))
    return app


class _Log(io.FileIO):
    """The work goes on when its progress cannot be written, as after `2>&1 | head` or to a full disk."""

    def write(self, data: Any, /) -> int:
        with suppress(OSError):
            return super().write(data)
        return len(data)


def run_program(app: typer.Typer) -> None:
    if sys.stderr is None:  # as after `2>&-`
        sys.stderr = io.TextIOWrapper(_Log(os.devnull, "w"))
    elif not sys.stderr.isatty():
        sys.stderr = io.TextIOWrapper(_Log(sys.stderr.fileno(), "w", closefd=False), write_through=True)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # any file name can be printed, and read back by a script
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    app(prog_name=app.info.name, windows_expand_args=False)  # a glob for --exclude must arrive as typed


def _with_plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def guarded(**arguments: Any) -> None:
        try:
            return command(**arguments)
        except BrokenPipeError:
            raise  # whoever read our output has gone: typer ends quietly, with exit code 1
        except Chroma3dError as error:
            message, code = str(error), 2 if isinstance(error, InputError) else 1
        except OSError as error:
            message, code = f"{error.filename or 'stopped'}: {error.strerror or error}", 1
        except MemoryError:
            message, code = "out of memory; try fewer --threads", 1
        except KeyboardInterrupt:
            message, code = "interrupted; the same command finishes the job", _INTERRUPTED
        console.error(message)
        raise typer.Exit(code)

    return guarded
