import cv2
import numpy as np
from chroma3d.core.models.chroma.relay import relay_prediction
from chroma3d.core.models.chroma.weights import load_network
from chroma3d.core.runtime import Workers
from chroma3d.core.training.metrics import psnr
from chroma3d.kernels.slicing.arrays import apply_grid
from varied_views import exposed


def pan(count, step=20):
    """Views along a texture that darkens and reddens, so that statistics mislead."""
    width = 96 + step * (count - 1)
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(96, width, 1)), (0, 0), 2)[..., None]
    scene = (np.linspace((130, 140, 150), (90, 60, 40), width) * np.exp(2 * noise)).clip(0, 255)
    return [scene[:, step * i :][:, :96].astype(np.uint8) for i in range(count)]


def scores(photos, truth):
    """Each frame's PSNR, predicted directly and relayed. The first photo is the reference."""
    network, images = load_network(), np.stack(photos) / np.float32(255)
    planes = images.transpose(0, 3, 1, 2)
    direct = network.predict(planes[1:], planes[0], workers=Workers(1))
    relayed = relay_prediction(network, planes[1:], direct, workers=Workers(1))
    return (
        np.array(
            [
                psnr(apply_grid(*pair), right / 255)
                for *pair, right in zip(each.grids, images[1:], truth[1:], strict=True)
            ]
        )
        for each in (direct, relayed)
    )


def test_frames_beyond_the_references_view_get_its_look_through_those_between():
    truth = pan(9)
    direct, relayed = scores([exposed(view, (0, -1, 0.5)[i % 3]) for i, view in enumerate(truth)], truth)
    assert relayed[4:].mean() > direct[4:].mean() + 4
    assert (relayed > np.minimum(direct, 55) - 1).all()  # 8 bits hold no more


def test_one_frame_or_identical_ones_stay_as_predicted():
    for count in (2, 4):
        same = pan(1) * count
        assert np.array_equal(*scores(same, same))
