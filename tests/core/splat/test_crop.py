from dataclasses import replace

import numpy as np
import pytest
import torch
from chroma3d.core.splat.crop import Crop, Region, crop_to_subject, sky_mask
from chroma3d.core.splat.scene import Scene
from chroma3d.core.splat.subject import Subject
from chroma3d.core.splat.viewpoints import Viewpoints
from objects import BALL, BROWN, METRES, RED, UNIT, UP, around, ball_scene, looking, painted, sphere


@pytest.mark.parametrize(
    ("frame", "knows_cameras"),
    [(UNIT, True), (METRES, True), (METRES, False)],
    ids=["unit", "metres", "PLY"],
)
def test_the_subject_is_kept_whole_without_its_table_its_neighbour_or_the_sky(frame, knows_cameras):
    scene = ball_scene(frame=frame)
    if not knows_cameras:
        scene = replace(scene, cameras={}, default_camera=scene.cameras["00.jpg"])
    kept = crop_to_subject(scene, Viewpoints(scene).all_round()).kept
    assert kept[: int(0.9 * BALL)].all() and not kept[BALL:].any()  # the last of the ball touch the table


@pytest.mark.parametrize(("distance", "aim"), [(5, 2.3), (7, 0)], ids=["framed high", "small"])
def test_the_table_is_found_though_it_fills_most_of_the_pictures_middle(distance, aim):
    turns = np.radians(np.arange(0, 360, 30))
    cameras = [looking((distance * np.sin(a), -distance, distance * np.cos(a)), (0, aim, 0)) for a in turns]
    scene = ball_scene(cameras, bush=(50, 0, 0))
    kept = crop_to_subject(scene, cameras).kept
    assert kept[: int(0.7 * BALL)].all() and not kept[BALL:].any()


def test_the_bumps_of_a_warped_table_do_not_join_the_subject():
    x, z = np.mgrid[-6:6:0.07, -6:6:0.07].reshape(2, -1)
    table = painted(np.c_[x, 0.3 - 0.12 * np.cos(3 * x) ** 3, z], BROWN, 0.045)
    splats = painted(sphere(BALL), RED, 0.06).joined(table)
    subject = Subject.of(splats, around(np.arange(0, 360, 30)), UP)
    assert subject.members[: BALL // 2].mean() > 0.9
    assert not subject.members[BALL:][np.hypot(x, z) > 1.5].any()


def test_a_faint_trail_does_not_join_a_neighbour_to_the_subject():
    scene = ball_scene(bush=(2.2, 0, 0))
    trail = painted(np.linspace((1, 0, 0), (1.8, 0, 0), 40), RED, 0.03)
    trail.opacity_logits[:] = -2
    splats = scene.splats.select(torch.arange(len(scene.splats) - 200)).joined(trail)
    members = Subject.of(splats, list(scene.cameras.values()), UP).members
    assert members[: int(0.9 * BALL)].mean() > 0.9 and not members[-240:-40].any()


def test_the_table_tells_which_way_is_up_when_the_camera_was_held_anyhow():
    scene = ball_scene(around(np.arange(0, 360, 30), 4, 4))
    subject = Subject.of(scene.splats, list(scene.cameras.values()), np.array([0.6, -0.6, 0.5]))
    assert subject.up @ UP > 0.999 and subject.floor.heights(np.zeros(3)) == pytest.approx(1, abs=0.02)


def test_views_of_a_place_keep_all_that_they_show():
    scene = ball_scene([looking((x, -3, z), (x, 1, z + 0.1)) for x in (-3, 0, 3) for z in (-3, 0, 3)])
    crop = crop_to_subject(scene, list(scene.cameras.values()))
    is_central = (scene.splats.means.abs() < 4).all(dim=1)
    assert crop.kept[is_central].float().mean() > 0.97 and not crop.kept[-200:].any()


def test_a_box_shortens_what_would_stick_out_of_it_and_drops_what_is_mostly_outside():
    splats = painted([(0, 0, 0), (0.5, 0, 0), (0.99, 0, 0), (2, 0, 0)], RED, 0.1)
    splats.log_scales[1:3, 0] = 0
    box = Region.box(np.array([(1, -1, 1), (-1, 1, -1)]))
    crop = Crop.of(Scene.of_splats(splats), torch.ones(4, dtype=torch.bool), box)
    assert crop.kept.tolist() == [True, True, False, False]
    torch.testing.assert_close(crop.log_scales.exp(), torch.tensor([[0.1, 0.1, 0.1], [0.25, 0.1, 0.1]]))


@pytest.mark.parametrize("is_recorded", [True, False])
def test_the_sky_is_the_whole_dome_and_nothing_else(is_recorded):
    scene = ball_scene(frame=METRES)
    sky = sky_mask(scene if is_recorded else replace(scene, backdrop=None), list(scene.cameras.values()))
    assert sky[-200:].all() and not sky[:-200].any()
