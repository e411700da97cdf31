"""`python -m chroma3d.cli` is `chroma`, and `python -m chroma3d.cli wild3r` is `wild3r`."""

import sys

from . import chroma, wild3r

_PROGRAMS = {"chroma": chroma.main, "wild3r": wild3r.main}

if __name__ == "__main__":
    program = sys.argv.pop(1) if sys.argv[1:] and sys.argv[1] in _PROGRAMS else "chroma"
    _PROGRAMS[program]()
