"""A pose for one more photo, in a model that is finished.

A model keeps no descriptors, and a workspace's may have no points. So the photo is matched with the views
most like it, and what it shares with two of them or more is triangulated from their poses.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np
import pycolmap

from ..collection.finding import Entry
from ..photos.formats import DEFAULT_MAX_PIXELS
from ..workers import Workers
from .export import full_size
from .links import glance
from .mapping import MIN_SIGHTINGS, quiet_colmap
from .model import camera_of, posed_images
from .resection import MAX_ERROR, resect
from .search import EFFORTS, Search
from .shots import DETECTORS, Shot, ShotReader

PARTNERS = 6  # views that the photo is matched with
MIN_PARALLAX = np.radians(1.0)
MIN_AGREEMENT = 0.5  # of the triangulated points; chance matches seldom survive triangulation


@dataclass(frozen=True)
class _Point:
    xyz: np.ndarray  # [3]
    place: int  # in the new photo
    sightings: dict[int, np.ndarray]  # image id, to [2] in its camera's pixels


def register_photo(
    model: pycolmap.Reconstruction,
    entries: Sequence[Entry],
    reference: Entry,
    *,
    workers: Workers,
    seed: int = 0,
    max_pixels: int = DEFAULT_MAX_PIXELS,
) -> pycolmap.Reconstruction | None:
    """A copy of the model with `reference` and the points that it sees; None if it gets no pose.

    `entries` are the model's photos. Their poses and cameras, and the points already there, stay as they are.
    """
    reader, seed = ShotReader(max_pixels), seed % 2**31
    posed = posed_images(model, [entry.name for entry in entries])
    chosen = _most_alike(reference, {index: entries[index] for index in posed}, reader, workers)
    photos = [reference, *(entries[index] for index in chosen)]
    shots = list(workers.at_most(DETECTORS).map(reader.read, photos, "Placing the reference"))
    search = Search(shots, reader, workers, seed)
    images = dict(enumerate((posed[index] for index in chosen), start=1))
    with quiet_colmap():
        for effort in EFFORTS:
            if not search.try_harder(effort, images.keys()):
                continue
            points, shot = _triangulate(search, images, seed), search.shots[0]
            if len(points) < MIN_SIGHTINGS:
                continue
            xy = shot.places[[point.place for point in points]]
            if found := resect(shot.camera(1), xy, np.array([point.xyz for point in points]), seed):
                lens, pose, agree = found
                if agree.sum() >= max(MIN_SIGHTINGS, MIN_AGREEMENT * len(points)):
                    return _joined(model, shot, lens, pose, [points[row] for row in np.flatnonzero(agree)])
    return None


def _most_alike(photo: Entry, views: Mapping[int, Entry], reader: ShotReader, workers: Workers) -> list[int]:
    if len(views) <= PARTNERS:
        return list(views)
    ours = reader.skim(photo)
    found = workers.map(lambda view: glance(ours, reader.skim(view)), list(views.values()), "Choosing views")
    matches = dict(zip(views, list(found), strict=True))
    return sorted(views, key=lambda index: -matches[index])[:PARTNERS]


def _triangulate(search: Search, images: Mapping[int, pycolmap.Image], seed: int) -> list[_Point]:
    """Shot 0 is the new photo; `images` has the model's image for each of the others."""
    tracks: dict[int, list[tuple[int, np.ndarray]]] = {}
    lenses, poses = {}, {}
    for index, image in images.items():
        shot, lenses[index], poses[index] = search.shots[index], camera_of(image), image.cam_from_world()
        to_camera = np.array([lenses[index].width, lenses[index].height]) / shot.size / shot.scale
        for ours, theirs in search.links.get((0, index), ()):
            tracks.setdefault(ours, []).append((index, shot.places[theirs] * to_camera))

    options = pycolmap.EstimateTriangulationOptions(min_tri_angle=MIN_PARALLAX)
    options.ransac.random_seed = seed
    options.ransac.max_error = MAX_ERROR / max(  # as an angle, for cameras of any size
        search.shots[index].size[0] * search.shots[index].scale * lens.mean_focal_length() / lens.width
        for index, lens in lenses.items()
    )
    points = []
    for place, track in tracks.items():
        if len(track) < 2:
            continue
        views, xy = zip(*track, strict=True)
        found = pycolmap.estimate_triangulation(
            np.array(xy), [poses[view] for view in views], [lenses[view] for view in views], options
        )
        if found:
            seen = {images[views[row]].image_id: xy[row] for row in np.flatnonzero(found["inliers"])}
            points.append(_Point(found["xyz"], place, seen))
    return points


def _joined(
    model: pycolmap.Reconstruction,
    shot: Shot,
    lens: pycolmap.Camera,
    pose: pycolmap.Rigid3d,
    points: Sequence[_Point],
) -> pycolmap.Reconstruction:
    joined, camera = copy(model), full_size(lens, shot)
    # The new rig takes its camera's id and the new frame its image's, so this one is free as all four.
    new_id = camera.camera_id = 1 + max(*model.cameras, *model.rigs, *model.images, *model.frames)
    joined.add_camera_with_trivial_rig(camera)
    xy = shot.places[[point.place for point in points]] / shot.scale
    joined.add_image_with_trivial_frame(pycolmap.Image(shot.entry.name, xy, new_id, new_id), pose)
    for row, point in enumerate(points):
        track = [pycolmap.TrackElement(new_id, row)]
        for image_id, seen_at in point.sightings.items():
            keypoints = joined.image(image_id).points2D
            track.append(pycolmap.TrackElement(image_id, len(keypoints)))
            keypoints.append(pycolmap.Point2D(seen_at))
        joined.add_point3D(point.xyz, pycolmap.Track(track))
    return joined
