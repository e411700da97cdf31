import json
from dataclasses import replace

import numpy as np
import pytest
from chroma3d.core.models.chroma.config import PRESETS
from chroma3d.core.models.chroma.model import init_chroma
from chroma3d.core.models.chroma.weights import save_network
from commandline import chroma, refusal
from shoots import HEIGHT, WIDTH, assert_corrected, load, names_in, save, shot, snapshot, truth, write_shoot

JOB = ("harmonize", "photos", "--out", "out", "--ref", "a.jpg")


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_shoot(tmp_path / "photos")


def save_untrained(path):
    save_network(path, init_chroma(replace(PRESETS["paper"], side=96, width=8, heads=2)))


@pytest.mark.parametrize("method", ["auto", "network", "match"])
def test_every_method_corrects_and_its_grids_apply(tmp_path, method):
    assert json.loads(chroma(*JOB, "--method", method, "--json").stdout)["method"] == method
    assert_corrected(load(tmp_path / "out/b.jpg"), truth(1))
    chroma("apply", "out", "photos", "--out", "again")
    assert (tmp_path / "again/b.jpg").read_bytes() == (tmp_path / "out/b.jpg").read_bytes()


@pytest.mark.slow
def test_other_weights_are_used_and_are_part_of_the_job(tmp_path):
    save_untrained(tmp_path / "net.safetensors")
    chroma(*JOB, "--weights", "net.safetensors")
    assert_corrected(load(tmp_path / "out/b.jpg"), truth(1))
    job = (*JOB, "--method", "network", "--weights", "net.safetensors")
    chroma(*job, "--overwrite")
    assert np.abs(load(tmp_path / "out/b.jpg").astype(int) - shot(1)).mean() < 2
    save_untrained(tmp_path / "net.safetensors")
    assert "other photos or settings" in refusal(*job)


def test_confidence_maps_are_named_like_masks_and_can_be_added_to_a_finished_job(tmp_path):
    chroma(*JOB, "--format", "png")
    before = snapshot(tmp_path / "out")
    for _ in ("the first time", "and again"):
        chroma(*JOB, "--format", "png", "--confidence", "maps")
    assert snapshot(tmp_path / "out") == before
    assert names_in(tmp_path / "maps") == ["a.png.png", "b.png.png", "c.png.png"]
    assert (load(tmp_path / "maps/a.png.png") == 255).all()
    other = load(tmp_path / "maps/b.png.png")
    assert other.shape == (HEIGHT, WIDTH) and 128 < other.mean() < 255


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--weights", "absent.safetensors"], "absent.safetensors: no such file"),
        (["--weights", "photos/a.jpg"], "a.jpg: damaged, or not a safetensors file"),
        (["--weights", "photos"], "photos: is a folder"),
        (["--method", "match", "--weights", "x"], "--weights: needs the network"),
        (["--method", "match", "--confidence", "maps"], "--confidence: needs the network"),
        (["--confidence", "photos"], "is the input photos; choose another folder (--confidence)"),
        (["--confidence", "out"], "overlaps the output"),
        (["--confidence", "out/maps"], "overlaps the output"),
        (["--confidence", "mine", "--overwrite"], "holds files that chroma did not write"),
    ],
)
def test_unusable_options_get_one_line_and_leave_nothing(tmp_path, arguments, message):
    write_shoot(tmp_path / "mine", ["a.jpg.png"])
    before = snapshot(tmp_path)
    assert message in refusal(*JOB, *arguments)
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_maps_for_an_earlier_run_leave_its_grids_and_reference_alone(photos, tmp_path):
    save(photos / "a.jpg", shot(0).repeat(2, axis=0).repeat(2, axis=1))
    job = "harmonize", "photos", "--out", "out", "--ref", "b.jpg"
    chroma(*job, "--max-pixels", 100_000, expect=1)
    before = snapshot(tmp_path / "out") | snapshot(tmp_path / "out.chroma")
    assert "a.jpg: could not be read by the earlier" in chroma(*job, "--confidence", "maps", expect=1).stderr
    assert snapshot(tmp_path / "out") | snapshot(tmp_path / "out.chroma") == before
    assert names_in(tmp_path / "maps") == ["b.jpg.png", "c.jpg.png"]


def test_the_networks_report_is_measured_at_matches(tmp_path):
    chroma(*JOB, "--method", "network", "--report", "report.html")
    findings = json.loads((tmp_path / "out.chroma/findings.json").read_text())
    before, after = np.abs(findings["stops"]["b.jpg"])[:, 0]
    assert before > 0.3 and after < 0.1 and findings["matches"] is None
