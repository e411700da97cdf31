"""COLMAP's feature database. Its keypoints stay right when colours change; its image names may not."""

import shutil
import sqlite3
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from ..collection.walking import portable_name
from ..output.atomic import naming_the_file


def copy_with_logs(source: Path, logs: Sequence[Path], target: Path) -> None:
    """One file with all that was committed. Even a reader makes files beside a database, so read a copy."""
    with tempfile.TemporaryDirectory() as scratch:
        with naming_the_file(Path(scratch).parent):
            for file in (source, *logs):
                shutil.copyfile(file, Path(scratch, file.name))
        with (
            closing(sqlite3.connect(Path(scratch, source.name))) as old,
            closing(sqlite3.connect(target)) as new,
        ):
            new.execute("PRAGMA journal_mode = OFF")
            old.backup(new)


def rename_images(database: Path, renamed: Mapping[str, str]) -> None:
    """Changes `database` in place. Keys are portable names."""
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("PRAGMA journal_mode = OFF")  # a private copy, which a crash may spoil
        if not connection.execute("PRAGMA table_info(images)").fetchall():
            return  # scripts make an empty file for COLMAP to fill
        rows = connection.execute("SELECT image_id, name FROM images").fetchall()
        changes = [
            (renamed[key], image_id) for image_id, name in rows if (key := portable_name(name)) in renamed
        ]
        connection.executemany("UPDATE images SET name = ? WHERE image_id = ?", changes)
