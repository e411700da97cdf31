"""What both kinds of training do with `--out`."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..core.output.atomic import remove_safetensors_leftovers
from ..core.output.journal import JOURNAL, Journal
from ..core.training.run import claim_run


@contextmanager
def hold_run(out: Path, job: dict[str, Any], *, overwrite: bool) -> Iterator[None]:
    """`overwrite` starts a run again only once: repeated after an interruption, it goes on."""
    journal = Journal(out / JOURNAL, hashlib.sha256(json.dumps(job).encode()).hexdigest())
    with claim_run(out, job, overwrite=overwrite and not journal.entries.get("overwrite")):
        remove_safetensors_leftovers(out)
        journal.note("overwrite", overwrite)
        yield
        journal.close()
