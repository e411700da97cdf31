"""Depth maps of a speckled ball on a mat, on a plain red table, with the mistakes that stereo makes."""

import cv2
import numpy as np
import pytest
from chroma3d.core.filters import dilate, erode
from chroma3d.core.runtime import Workers
from chroma3d.core.splat.free_space import FreeSpaceConfig, carve_depth_maps, choose_witnesses
from chroma3d.core.splat.mvs import StereoConfig, StereoView
from objects import around


def trace(camera, name):
    """Return the view, its true inverse depth, and the masks of the ball and of all that has texture."""
    rays, eye = camera.rays(), camera.position
    a, b = (rays**2).sum(axis=2), rays @ eye
    is_ball = b * b > a * (eye @ eye - 1)
    to_ball = (-b - np.sqrt(abs(b * b - a * (eye @ eye - 1)))) / a
    depth = np.where(is_ball, to_ball, (1 - eye[1]) / rays[..., 1])
    points = eye + rays * depth[..., None]
    is_textured = is_ball | (np.linalg.norm(points[..., ::2], axis=2) < 1.8)
    grey = np.where(is_ball, 90, 190) + 30 * np.sin(17 * points).sum(axis=2) / 2
    rgb = np.where(is_textured[..., None], grey[..., None], (200, 30, 20)).astype(np.uint8)
    nothing = np.zeros(camera.shape, np.float32)
    view = StereoView(name, camera, rgb, nothing == 0, nothing, np.arange(0), clearance=3)
    return view, (1 / depth).astype(np.float32), is_ball, is_textured


@pytest.fixture(scope="module")
def orbit():
    cameras = around(np.arange(0, 360, 12), distance=4.5, height=3)
    return [trace(camera.with_long_side(128), str(index)) for index, camera in enumerate(cameras)]


def carved(orbit, depths, by_colour=True):
    views, configs = [view for view, *_ in orbit], (FreeSpaceConfig(), StereoConfig())
    return carve_depth_maps(views, depths, 5, *configs, Workers(), by_colour=by_colour)


@pytest.mark.parametrize("by_colour", [True, False])
def test_a_plain_background_gives_back_the_depth_that_it_borrowed_from_an_outline(orbit, by_colour):
    fattened = [
        np.where(is_textured, truth, cv2.dilate(truth * is_ball, np.ones((11, 11), np.uint8)))
        for _, truth, is_ball, is_textured in orbit
    ]
    for (_, truth, is_ball, is_textured), before, after in zip(
        orbit, fattened, carved(orbit, fattened, by_colour), strict=True
    ):
        fringe = (before > 0) & ~dilate(is_textured, 3)
        assert fringe.sum() > 100 and (after.measured[fringe] > 0).mean() < 0.05
        assert (after.measured == truth)[erode(is_ball, 5)].mean() > 0.95


def test_guesses_beside_an_outline_do_not_hang_in_the_air(orbit):
    maps = carved(orbit, [truth * is_textured for _, truth, _, is_textured in orbit])
    for (view, _, is_ball, is_textured), (_, guess) in zip(orbit, maps, strict=True):
        beside = dilate(is_ball, 21) & ~dilate(is_textured, 7)
        points = view.points(guess * beside)
        points = points[points[:, 1] > -0.6]  # what is higher has the red table behind it in every view
        assert len(points) > 100 and (np.linalg.norm(points, axis=1) < 1.6).mean() < 0.05


def test_a_mistake_that_neighbours_share_is_refuted_from_the_side(orbit):
    depths, ghosts = [truth * is_textured for _, truth, _, is_textured in orbit], []
    for (view, *_), depth in zip(orbit[:3], depths, strict=False):
        _, pixels, distances = view.camera.project(np.mgrid[1.3:1.7:20j, 0:0.3:20j, 0:0:1j].reshape(3, -1).T)
        depth.flat[pixels] = 1 / distances
        ghosts.append(pixels)
    for pixels, after in zip(ghosts, carved(orbit, depths), strict=False):
        assert (after.measured.flat[pixels] > 0).mean() < 0.1


def test_witnesses_are_the_neighbours_and_views_from_all_round(orbit):
    views = [view for view, *_ in orbit]
    chosen = choose_witnesses(views[0], views, FreeSpaceConfig(near_witnesses=4, far_witnesses=4))
    assert set(chosen[:4]) == {1, 2, 28, 29} and 15 in chosen and len(set(chosen) - {0}) == 8
    assert choose_witnesses(views[0], views[:1], FreeSpaceConfig()) == []
