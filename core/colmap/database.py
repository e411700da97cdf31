"""COLMAP's feature database. Its keypoints stay right when colours change; its image names may not."""

import sqlite3
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from ..collection.walking import portable_name


def rename_images(database: Path, renamed: Mapping[str, str]) -> None:
    """Changes `database` in place. Keys are portable names."""
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("PRAGMA journal_mode = OFF")  # a private copy, which a crash may spoil
        rows = connection.execute("SELECT image_id, name FROM images").fetchall()
        changes = [
            (renamed[key], image_id) for image_id, name in rows if (key := portable_name(name)) in renamed
        ]
        connection.executemany("UPDATE images SET name = ? WHERE image_id = ?", changes)
