"""Failures that a user can act on. Each message is one line that names the file and the cause."""


class Chroma3dError(Exception):
    """The work failed: exit code 1."""


class InputError(Chroma3dError):
    """An argument or an input file is unusable: exit code 2."""
