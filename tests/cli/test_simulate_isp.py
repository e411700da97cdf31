import json

from chroma3d.cli.chroma import app
from photo_files import smooth_pixels
from PIL import Image
from typer.testing import CliRunner


def run(*arguments):
    return CliRunner().invoke(app, ["simulate-isp", *map(str, arguments)])


def test_options_reach_the_output_and_the_input_is_safe(tmp_path):
    photos, out = tmp_path / "photos", tmp_path / "out"
    photos.mkdir()
    Image.fromarray(smooth_pixels()).save(photos / "a.png")
    original = (photos / "a.png").read_bytes()

    result = run(photos, "--out", out, "--preset", "paper", "--seed", 3, "--format", "jpeg", "--json")
    assert (result.exit_code, json.loads(result.stdout)["written"]) == (0, {"a.png": "a.jpg"})
    record = json.loads((tmp_path / "out.chroma" / "isp.json").read_text())
    assert (record["preset"], record["seed"], record["photos"]["a.png"]["vignetting"]) == ("paper", 3, 0)

    assert run(photos, "--out", photos, "--overwrite").exit_code == 2
    assert (photos / "a.png").read_bytes() == original
