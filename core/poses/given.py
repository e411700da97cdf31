"""The poses that a workspace already has, used as they are."""

from ..collection.finding import Collection, Failure
from ..collection.walking import portable_name
from ..colmap.model import read_model
from ..errors import InputError
from ..wording import count, first_few
from .checking import check_camera
from .model import Poses, posed_images


def workspace_poses(collection: Collection) -> Poses | None:
    """The model that holds most of the photos; None if there is no model, and poses must be recovered."""
    workspace = collection.workspace
    if workspace is None or not workspace.models:
        return None
    names = [entry.name for entry in collection.photos]
    models = {workspace.root / folder: read_model(workspace.root / folder) for folder in workspace.models}
    where = max(
        models, key=lambda folder: (len(posed_images(models[folder], names)), len(models[folder].images))
    )
    model = models[where]
    posed = posed_images(model, names)

    present = {portable_name(name) for name in (*names, *collection.excluded)}
    missing = sorted(
        image.name for image in model.images.values() if portable_name(image.name) not in present
    )
    if missing:
        raise InputError(
            f"{where}: {workspace.root / 'images'} lacks {count(len(missing), 'photo')} of this model "
            f"({first_few(missing)}); put them back, or give that folder as PHOTOS to recover poses anew"
        )
    if len(posed) < 2:
        raise InputError(
            f"{where}: has a pose for {count(len(posed), 'photo')}, and a scene needs at least 2"
        )
    for index, image in posed.items():
        check_camera(image, collection.photos[index].path)
    left_out = tuple(
        Failure(entry.name, f"{entry.path}: has no pose in {where}")
        for index, entry in enumerate(collection.photos)
        if index not in posed
    )
    choice = f"{where}: used, as the largest of {len(models)} models ({count(len(posed), 'photo')})"
    return Poses(model, left_out, (choice,) if len(models) > 1 else ())
