"""Importing a library that only one of the package's extras installs."""

from importlib import import_module
from types import ModuleType

from .errors import InputError


def require(module: str, extra: str) -> ModuleType:
    """The module, or an InputError that says how to get it."""
    try:
        return import_module(module)
    except (ImportError, OSError) as error:  # OSError: from a missing system library
        library = module.partition(".")[0]
        install = f'in chroma3d\'s source folder, run: pip install -e ".[{extra}]"'
        if isinstance(error, ModuleNotFoundError):
            missing = (error.name or library).partition(".")[0]
            raise InputError(f"{missing} is not installed; {install}") from error
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{library} does not load ({cause}); mend that, or {install}") from error
