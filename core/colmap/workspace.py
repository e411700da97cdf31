"""What a COLMAP workspace or a nerfstudio data set holds besides its photos."""

import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

from ..collection.walking import is_junk, list_files, natural_key
from .transforms import TRANSFORMS, Transforms, read_transforms

RECORDS_FOLDER = "chroma"
_SCALED_IMAGES = re.compile(r"images_\d+")
_COMPANIONS = re.compile(r"(masks?|depths?|normals?)(_\d+)?")
_PROJECT_SUFFIXES = {".csv", ".db", ".ini", ".json", ".npy", ".ply", ".tsv", ".txt", ".xml", ".yaml", ".yml"}
_DATABASE_HELPER = re.compile(r".*\.db-(wal|shm|journal)", re.IGNORECASE)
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
    images: str  # the photos' folder: images, unless a transforms.json has them elsewhere; "" for `root`
    listed: tuple[str, ...] | None  # in that case the photos, by their names within that folder
    transforms: tuple[Transforms, ...]

    def side_files(self) -> set[str]:
        return {name for one in self.transforms for name in one.side_files}

    def database_logs(self, name: str) -> list[str]:
        """The files in which SQLite keeps changes to `name` while it is open, and after a crash."""
        logs = [f"{name}-wal", f"{name}-journal"] if name.lower().endswith(".db") else []
        return [log for log in logs if (self.root / log).is_file() and (self.root / log).stat().st_size]

    def carried_files(self) -> list[str]:
        """All but the photos, of what a copy is made from."""
        lists = [one.name for one in self.transforms]
        logs = [log for name in self.project_files for log in self.database_logs(name)]
        whole = [*self.model_files, *self.companions, *self.project_files]
        return [*whole, *lists, *sorted(self.side_files()), *logs]


def find_workspace(root: Path) -> Workspace | None:
    """A workspace has `images/` and `sparse/`, or is on its way there: it has masks or a database.

    A nerfstudio data set is one too, wherever its `transforms.json` says that the photos are.
    """
    if not (root / "images").is_dir() and not any(root.glob("transforms*.json")):
        return None
    children = sorted((child.name for child in root.iterdir() if not is_junk(child.name)), key=natural_key)
    folders = [name for name in children if (root / name).is_dir()]
    read = (read_transforms(root / name) for name in children if TRANSFORMS.fullmatch(name))
    transforms = [one for one in read if one]
    images, listed = "images", None
    if not all(map(_has_usual_folders, transforms)):
        if "images" in folders and "sparse" in folders:
            transforms = list(filter(_has_usual_folders, transforms))
        else:
            paths = sorted({photo for one in transforms for photo in one.photos}, key=natural_key)
            images = posixpath.commonpath([_parent(path) for path in paths])
            listed = tuple(path[len(images) :].lstrip("/") for path in paths)
    scaled = [name for name in folders if _SCALED_IMAGES.fullmatch(name) and name != images]
    companions = [name for name in folders if _COMPANIONS.fullmatch(name)]
    signs = {"sparse", "database.db", "transforms.json"}.intersection(children)
    if not (listed or ("images" in folders and (signs or transforms or companions or scaled))):
        return None

    def files_in(*places: str) -> list[str]:
        places = tuple(place for place in places if (root / place).is_dir())
        return [f"{place}/{name}" for place in places for name in list_files(root / place)]

    sparse = files_in("sparse", "colmap/sparse")  # the second is where ns-process-data leaves its model
    models = list(
        dict.fromkeys(_parent(name) for name in sparse if name.endswith(("/images.bin", "/images.txt")))
    )
    model_files = [name for name in sparse if _parent(name) in models and Path(name).name in MODEL_FILES]
    project = [n for n in children if n not in folders and Path(n).suffix.lower() in _PROJECT_SUFFIXES]
    project += ["colmap/database.db"] if (root / "colmap/database.db").is_file() else []

    whole = {"sparse", RECORDS_FOLDER, *scaled, *companions, *([] if listed else ["images"])}
    named = {*sparse, *project, *(name for one in transforms for name in (*one.photos, *one.side_files))}
    in_part = {name.partition("/")[0] for name in named}.intersection(folders) - whole
    rest = [name for name in children if name not in whole | in_part] + files_in(*sorted(in_part))
    edited = {one.name for one in transforms}
    helpers = set(filter(_DATABASE_HELPER.fullmatch, (*sparse, *rest)))  # they go into their database's copy
    return Workspace(
        root=root,
        models=tuple(models),
        model_files=tuple(model_files),
        scaled=tuple(scaled),
        companions=tuple(files_in(*companions)),
        project_files=tuple(
            name for name in (*project, *sparse) if name not in {*model_files, *edited, *helpers}
        ),
        unknown=tuple(name for name in rest if name not in named and name not in helpers),
        images=images,
        listed=listed,
        transforms=tuple(transforms),
    )


def _has_usual_folders(transforms: Transforms) -> bool:
    folders = {photo.partition("/")[0] for photo in transforms.photos}
    return all(folder == "images" or _SCALED_IMAGES.fullmatch(folder) for folder in folders)


def _parent(name: str) -> str:
    return name.rpartition("/")[0]
