"""A city's folder, which several shards may fill at once. Each scene is an output folder of its own."""

import json
import re
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock

from ..collection.walking import is_junk
from ..colmap.workspace import RECORDS_FOLDER
from ..errors import InputError
from ..manifests import read_versioned
from ..output.atomic import STAGING_PREFIX, write_atomically
from ..output.folder import Output, open_output
from ..wording import first_few
from .dataset import MANIFEST, CityManifest, CityScene, SceneFiles

_SCENE_NAME = re.compile(r"scene-\d{4}")
_TAG = ".city"  # of the staged manifest


def claim_city(out: Path, manifest: CityManifest, *, overwrite: bool) -> None:
    """Write the manifest. Scenes made with other settings are refused, or with `overwrite` removed."""
    path = out / MANIFEST
    children = sorted(child for child in out.glob("*") if not is_junk(child.name))
    scenes = [child for child in children if _SCENE_NAME.fullmatch(child.name)]
    if not path.exists() and (foreign := [child.name for child in children if child not in scenes]):
        raise InputError(
            f"{out}: holds files that are no city ({first_few(foreign, 2)}); choose another --out"
        )
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{out}: cannot write here: {error.strerror}") from error
    with FileLock(out / ".lock"):
        for leftover in out.glob(f"{STAGING_PREFIX}*{_TAG}"):
            leftover.unlink()
        old = read_versioned(path, CityManifest, "the manifest of a city") if path.exists() else manifest
        if changed := [key for key, value in manifest.settings.items() if old.settings.get(key) != value]:
            if not overwrite:
                raise InputError(
                    f"{out}: holds a city made with other settings ({', '.join(changed)}); "
                    "pass --overwrite to replace it, or choose another --out"
                )
            for folder in scenes:
                with open_scene(folder, manifest, overwrite=True) as output:
                    output.write(output.records / "emptied", b"")  # old results go with the first new file
        else:
            manifest = manifest.model_copy(update={"scenes": max(old.scenes, manifest.scenes)})
        write_atomically(path, manifest.encode(), _TAG)


def open_scene(folder: Path, manifest: CityManifest, *, overwrite: bool) -> AbstractContextManager[Output]:
    return open_output(folder, folder / RECORDS_FOLDER, json.dumps(manifest.settings), overwrite=overwrite)


def is_finished(output: Output) -> bool:
    """Whether this job wrote the scene's manifest, and no file has been lost since."""
    files = SceneFiles(output.folder)
    if not output.has(files.manifest):
        return False
    scene = CityScene.read(output.folder)
    views = (files.of_view(view, scene.lights, scene.has_transients(view)) for view in range(scene.views))
    return all(output.has(path) for paths in views for path in paths)
