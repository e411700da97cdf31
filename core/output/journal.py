"""What an unfinished job has done so far, in a hidden file that goes when the job ends well.

JSON lines of `[job, key, value]`. A line that a crash cut short only means that its step is done again.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from .atomic import naming_the_file

JOURNAL = ".unfinished"


class Journal:
    """`entries` is what this very job has noted since another last did. Only one run may use it at a time."""

    def __init__(self, path: Path, job: str) -> None:
        self._path, self._job = path, job
        self.entries: dict[str, Any] = {}
        for line in path.read_bytes().splitlines() if path.is_file() else ():
            with suppress(ValueError, TypeError, RecursionError):
                owner, key, value = json.loads(line)
                if owner == job:
                    self.entries[key] = value
                else:
                    self.entries.clear()

    def note(self, key: str, value: Any) -> None:
        """`value` is anything that JSON can hold."""
        with naming_the_file(self._path), self._path.open("ab") as stream:
            stream.write(b"\n" + json.dumps([self._job, key, value]).encode())
        self.entries[key] = value

    def close(self) -> None:
        """The job has ended well."""
        self._path.unlink(missing_ok=True)
