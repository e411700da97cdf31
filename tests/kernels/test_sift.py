import numpy as np
import pytest
from chroma3d.kernels.sift.interface import detect_sift

MIN_CONTRAST = 0.02 / 3


def blobs(height, width, count=400, seed=0):
    """A picture of overlapping spots, light and dark, of many sizes."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:height, :width] + 0.5
    picture = np.zeros((height, width))
    for cx, cy, size, level in rng.uniform([0, 0, 0.3, -1], [width, height, 2.2, 1], (count, 4)):
        picture += level * np.exp(-((x - cx) ** 2 + (y - cy) ** 2) / (2 * np.exp(size) ** 2))
    return (128 + 127 * np.tanh(picture)).astype(np.uint8)


def nearest(xy, degrees, found):
    """For each keypoint, the row of the most similar in place and orientation, and whether it is the same."""
    apart = np.linalg.norm(xy[:, None] - found.xy, axis=2)
    turned = abs((degrees[:, None] - found.degrees + 180) % 360 - 180)
    misfit = np.maximum(apart / 0.2, turned / 8)
    return misfit.argmin(axis=1), misfit.min(axis=1) < 1


def test_it_finds_and_describes_what_opencv_does(cpu_path):
    cv2 = pytest.importorskip("cv2", exc_type=ImportError)
    grey = blobs(150, 203)
    points, descriptors = cv2.SIFT.create(contrastThreshold=3 * MIN_CONTRAST).detectAndCompute(grey, None)
    found = detect_sift(grey, 10_000, MIN_CONTRAST)
    # OpenCV's pixel centres are whole numbers, and its keypoints lie 0.25 too far.
    xy, degrees = np.array([p.pt for p in points]) + 0.25, np.array([p.angle for p in points])
    rows, same = nearest(xy, degrees, found)

    assert len(points) > 150 and len(found.xy) == pytest.approx(len(points), rel=0.05)
    assert same.mean() > 0.9
    np.testing.assert_allclose(
        found.sigma[rows][same], np.array([p.size / 2 for p in points])[same], rtol=0.05
    )
    cosines = (descriptors * found.descriptors[rows]).sum(axis=1) / np.linalg.norm(descriptors, axis=1)
    assert np.quantile(cosines[same], 0.05) > 0.98


def test_a_spot_is_found_at_its_centre_and_size(cpu_path):
    y, x = np.mgrid[:80, :90] + 0.5
    grey = (40 + 200 * np.exp(-((x - 41.3) ** 2 + (y - 37.8) ** 2) / (2 * 4**2))).round().astype(np.uint8)
    found = detect_sift(grey, 1, MIN_CONTRAST, degrees=0)
    np.testing.assert_allclose(found.xy, [[41.3, 37.8]], atol=0.05)
    assert found.sigma[0] == pytest.approx(4 / 2 ** (1 / 6), rel=0.03)  # the finer of the two Gaussians


def test_a_turned_picture_gives_the_same_descriptors(cpu_path):
    grey = blobs(128, 160)
    plain, turned = (detect_sift(each, 10_000, MIN_CONTRAST) for each in (grey, np.rot90(grey, -1)))
    rows, same = nearest(np.c_[128 - plain.xy[:, 1], plain.xy[:, 0]], plain.degrees + 90, turned)
    assert same.mean() > 0.8
    assert np.median((plain.descriptors * turned.descriptors[rows]).sum(axis=1)[same]) > 0.99


def test_the_count_keeps_the_strongest_of_the_valid_part(cpu_path):
    grey, valid = blobs(100, 140), np.zeros((100, 140), bool)
    valid[:, 70:] = True
    every = detect_sift(grey, 10_000, MIN_CONTRAST, degrees=90)
    few = detect_sift(grey, 20, MIN_CONTRAST, valid=valid, degrees=90)
    assert (np.diff(every.contrast) <= 0).all() and (every.degrees == 90).all()
    np.testing.assert_array_equal(few.xy, every.xy[every.xy[:, 0] >= 70][:20])


@pytest.mark.parametrize("shape", [(0, 0), (1, 1), (5, 200), (6, 6), (7, 301), (33, 16), (64, 48)])
def test_noise_of_any_size_gives_sound_keypoints(cpu_path, shape):
    grey = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    found, again = (detect_sift(grey, 500, MIN_CONTRAST) for _ in range(2))
    assert ((found.xy > 0) & (found.xy < shape[::-1])).all()
    np.testing.assert_allclose(np.linalg.norm(found.descriptors, axis=1), 1, atol=1e-4)
    np.testing.assert_array_equal(found.descriptors, again.descriptors)
    assert len(detect_sift(np.full(shape, 200, np.uint8), 500, MIN_CONTRAST).xy) == 0


def test_arrays_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="uint8"):
        detect_sift(np.zeros((20, 20), np.float32), 10, MIN_CONTRAST)
    with pytest.raises(ValueError, match="does not fit"):
        detect_sift(np.zeros((20, 20), np.uint8), 10, MIN_CONTRAST, valid=np.ones((20, 19), bool))
