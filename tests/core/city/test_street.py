import numpy as np
import pytest
from chroma3d.core.city.cameras import Shot, draw_shot
from chroma3d.core.city.models import Library
from chroma3d.core.city.street import build_street, ground_level
from chroma3d.core.city.tracer import Meshes, Stage, start_mitsuba
from chroma3d.core.city.transients import draw_transients


@pytest.fixture(scope="module")
def street():
    return build_street(np.random.default_rng(1), Library())


def test_cameras_fill_the_papers_fan(street):
    random = np.random.default_rng(0)
    shots = [draw_shot(random, street) for _ in range(500)]
    x, y, z = np.array([shot.position for shot in shots]).T
    for values, (low, high) in [
        (np.degrees(np.arctan2(x, z)), (-60, 60)),
        (np.hypot(x, z), (10, 25)),
        (y - list(map(ground_level, z)), (1, 2)),
        (np.array([shot.field_degrees for shot in shots]), (40, 100)),
    ]:
        assert low <= values.min() and values.max() <= high and np.ptp(values) > 0.95 * (high - low)
    for shot in shots:
        assert np.linalg.det(shot.axes) == pytest.approx(1) and shot.axes[1, 1] < 0
        x, y, _ = shot.position - shot.axes[2] * shot.position[2] / shot.axes[2, 2]
        assert abs(x) < 7 and 1 < y < street.target_height  # where its axis meets the facade


def test_no_camera_is_inside_anything(street):
    pytest.importorskip("mitsuba")
    start_mitsuba("cpu", 1, 1)
    random, stage = np.random.default_rng(0), Stage(4, Meshes.of(street.model))
    for _ in range(60):
        shot = draw_shot(random, street)
        crowd = Stage(4, Meshes.of(draw_transients(random, street, shot, Library())))
        for axes in (shot.axes, shot.axes * [[-1], [1], [-1]]):
            for depth in (part.depth(Shot(shot.position, axes, 60), 8) for part in (stage, crowd)):
                assert depth[depth > 0].min(initial=np.inf) > 0.6
