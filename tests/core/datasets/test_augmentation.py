import numpy as np
import torch
from chroma3d.core.datasets.augmentation import (
    IspAugmentation,
    IspAugmentationConfig,
    ViewConfig,
    synthesize_views,
    warp_quad,
)
from chroma3d.core.harmonize.isp import IspPreset


def test_some_scenes_show_one_photo_and_some_show_several():
    counts = []
    for seed in range(40):
        levels = iter(range(10, 250, 10))
        views = synthesize_views(
            lambda levels=levels: np.full((40, 60, 3), next(levels), np.uint8),
            4,
            16,
            np.random.default_rng(seed),
            ViewConfig(),
        )
        assert (views.shape, views.dtype) == ((4, 16, 16, 3), np.uint8)
        assert views.min() >= 8  # no border is filled with black
        counts.append(len(np.unique((views / 10).round())))
    assert 0.15 < np.mean(np.array(counts) == 1) < 0.6


def test_targets_agree_with_the_reference_and_inputs_vary_from_not_at_all_to_much():
    frame = torch.randint(256, (8, 8, 3), generator=torch.Generator().manual_seed(0)) / 255
    augmentation = IspAugmentation.draw(
        200, 3, IspPreset.CAMERA, torch.Generator().manual_seed(0), IspAugmentationConfig()
    )
    inputs, targets = augmentation.apply(frame.repeat(200, 4, 1, 1, 1), torch.arange(200))
    torch.testing.assert_close(targets, inputs[:, :1].expand_as(targets), atol=1.01 / 255, rtol=0)
    errors = (inputs - targets)[:, 1:].abs().mean((2, 3, 4))
    assert 0.05 < (errors < 1e-3).float().mean() < 0.4 < (errors > 0.03).float().mean()
    assert 0.1 < ((targets[:, 0] - frame).abs().mean((1, 2, 3)) > 0.01).float().mean() < 0.9


def test_the_whole_quad_is_the_photo_reduced():
    photo = np.random.default_rng(0).random((16, 16, 3), np.float32)
    cut = warp_quad(photo, np.array([[0, 0], [1, 0], [1, 1], [0, 1]]), 8)
    np.testing.assert_allclose(cut, photo.reshape(8, 2, 8, 2, 3).mean((1, 3)), atol=1e-5)


def test_metered_exposures_scatter_about_the_references_and_casts_go_beyond_the_presets():
    def changes(**shares):
        config = IspAugmentationConfig(bracketed_share=0, **shares)
        return IspAugmentation.draw(
            300, 3, IspPreset.CAMERA, torch.Generator().manual_seed(0), config
        ).changes

    plain, varied = changes(), changes(metered_share=1, cast_share=1, vivid_share=1)
    plain_stops, stops = ((each.exposure * each.digital_gain).log2() for each in (plain, varied))
    assert plain_stops.mean() < -0.4 and abs(stops.mean()) < 0.1 and stops.std() > 0.5
    assert plain.white_balance.log2().abs().max() <= 0.4 < 1 < varied.white_balance.log2().abs().max()
    assert varied.colour_matrix.det().std() > 2 * plain.colour_matrix.det().std()
    torch.testing.assert_close(varied.colour_matrix.sum(2), torch.ones(900, 3))  # grey stays grey


def pairs_of(frame, **shares):
    """The inputs and targets of 200 scenes, each of a reference and one frame."""
    config = IspAugmentationConfig(look_share=0, outlier_share=0, **shares)
    augmentation = IspAugmentation.draw(200, 1, IspPreset.PAPER, torch.Generator().manual_seed(0), config)
    inputs, targets = augmentation.apply(frame.repeat(200, 2, 1, 1, 1), torch.arange(200))
    return inputs[:, 1], targets[:, 1]


def test_a_ramp_tilts_the_light_of_inputs_but_not_of_targets():
    grey = torch.full((8, 8, 3), 100 / 255)
    (plain, _), (ramped, targets) = pairs_of(grey), pairs_of(grey, ramp_share=1)
    assert (plain[:, :, 0] - plain[:, :, -1]).abs().max() < 0.005
    assert (ramped[:, :, 0] - ramped[:, :, -1]).abs().max() > 0.1
    assert torch.equal(targets, grey.expand_as(targets))


def test_a_filmic_curve_deepens_dark_frames_and_leaves_unchanged_ones_so():
    levels = (torch.arange(256) / 255).view(16, 16, 1).expand(-1, -1, 3)
    (plain, _), (filmic, _) = pairs_of(levels), pairs_of(levels, filmic_share=1)
    unchanged, dark = (plain - levels).abs().amax((1, 2, 3)) < 1e-6, plain.mean((1, 2, 3)) < 0.3
    assert unchanged.any() and torch.equal(filmic[unchanged], plain[unchanged])
    assert filmic[dark].mean() < 0.9 * plain[dark].mean()


def test_a_dark_frame_shows_what_a_bright_look_has_clipped():
    highlights = torch.linspace(0.85, 1, 16).view(4, 4, 1).expand(-1, -1, 3)
    inputs, targets = pairs_of(highlights, bright_share=1)
    blown = targets.amin((1, 2, 3)) == 1
    assert blown.any() and (inputs[blown].std((1, 2))[:, 1] > 0.005).float().mean() > 0.4
