import pkgutil

import pytest
from chroma3d import pipelines
from chroma3d.pipelines import (
    ApplySettings,
    HarmonizeSettings,
    InputError,
    RenderSettings,
    apply_grids,
    harmonize_photos,
    render_scene,
)
from rendering import saved, square_scene
from shoots import assert_corrected, load, truth, write_shoot


def test_every_public_name_resolves_to_a_class_or_function():
    assert all(callable(getattr(pipelines, name)) for name in pipelines.__all__)
    assert not hasattr(pipelines, "open_mirror")


def test_no_module_can_shadow_a_public_name():
    assert not {module.name for module in pkgutil.iter_modules(pipelines.__path__)} & set(pipelines.__all__)


def test_harmonize_then_apply_with_plain_strings_in_silence(tmp_path, capfd):
    photos = str(write_shoot(tmp_path / "photos"))
    first = harmonize_photos(photos, ref="a.jpg", settings=HarmonizeSettings(threads=1))
    assert (first.out, first.reference) == (tmp_path / "photos-harmonized", tmp_path / "photos/a.jpg")
    second = apply_grids(first.grids, photos, str(tmp_path / "out"), settings=ApplySettings(format="png"))
    assert_corrected(load(second.out / second.written["b.jpg"]), truth(1))
    assert capfd.readouterr() == ("", "")


def test_render_with_plain_strings_in_silence(tmp_path, capfd):
    scene = str(saved(square_scene(), tmp_path / "scene"))
    settings = RenderSettings(format="png", frames=2, size=(40, 30), threads=1)
    result = render_scene(scene, str(tmp_path / "out"), settings=settings)
    assert [load(result.out / name).shape for name in result.written] == [(30, 40, 3)] * 2
    assert capfd.readouterr() == ("", "")


def test_mistakes_raise(tmp_path):
    with pytest.raises(InputError, match="holds no photos"):
        harmonize_photos(tmp_path)
    with pytest.raises(ValueError, match="qualty"):
        HarmonizeSettings(qualty=90)
