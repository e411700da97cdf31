"""What a COLMAP workspace holds besides its photos. Looks at names only."""

import re
from dataclasses import dataclass
from pathlib import Path

from ..collection.walking import is_junk, list_files, natural_key

RECORDS_FOLDER = "chroma"
_SCALED_IMAGES = re.compile(r"images_\d+")
_COMPANIONS = re.compile(r"(masks?|depths?|normals?)(_\d+)?")
_PROJECT_SUFFIXES = {".csv", ".db", ".ini", ".json", ".npy", ".ply", ".tsv", ".txt", ".xml", ".yaml", ".yml"}
MODEL_FILES = {
    f"{part}.{form}"
    for part in ("cameras", "frames", "images", "points3D", "rigs")
    for form in ("bin", "txt")
}


@dataclass(frozen=True)
class Workspace:
    """Every string is a path relative to `root`."""

    root: Path
    models: tuple[str, ...]  # folders: sparse/0, sparse/1, or sparse itself
    model_files: tuple[str, ...]
    scaled: tuple[str, ...]  # folders of smaller copies: images_2, images_4
    companions: tuple[str, ...]  # files named after a photo: masks/a.jpg.png, depths/a.png
    project_files: tuple[str, ...]  # database.db, test.txt, sparse/0/project.ini
    unknown: tuple[str, ...]  # the rest, such as dense/: it may have been made from the old colours


def find_workspace(root: Path) -> Workspace | None:
    """A workspace has `images/` and `sparse/`, or is on its way there: it has masks or a database."""
    if not (root / "images").is_dir():
        return None
    children = sorted((child.name for child in root.iterdir() if not is_junk(child.name)), key=natural_key)
    folders = [name for name in children if (root / name).is_dir()]
    scaled = [name for name in folders if _SCALED_IMAGES.fullmatch(name)]
    companions = [name for name in folders if _COMPANIONS.fullmatch(name)]
    if not (
        "sparse" in folders
        or "database.db" in children
        or "transforms.json" in children
        or companions
        or scaled
    ):
        return None

    def files_in(folder: str) -> list[str]:
        return [f"{folder}/{name}" for name in list_files(root / folder)]

    sparse = files_in("sparse") if "sparse" in folders else []
    models = list(
        dict.fromkeys(_parent(name) for name in sparse if name.endswith(("/images.bin", "/images.txt")))
    )
    model_files = [name for name in sparse if _parent(name) in models and Path(name).name in MODEL_FILES]
    project = [n for n in children if n not in folders and Path(n).suffix.lower() in _PROJECT_SUFFIXES]
    known = {"images", "sparse", RECORDS_FOLDER, *scaled, *companions, *project}
    return Workspace(
        root=root,
        models=tuple(models),
        model_files=tuple(model_files),
        scaled=tuple(scaled),
        companions=tuple(name for folder in companions for name in files_in(folder)),
        project_files=(*project, *(name for name in sparse if name not in model_files)),
        unknown=tuple(name for name in children if name not in known),
    )


def _parent(name: str) -> str:
    return name.rpartition("/")[0]
