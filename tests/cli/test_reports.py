"""`--report`: where it is written, and what a browser shows of it."""

import base64
import io
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import square
from chroma3d.core.harmonize.grid_store import load_grids
from chroma3d.core.io.collection import Collection, PhotoEntry
from chroma3d.core.models.chroma.weights import SHIPPED
from chroma3d.core.runtime import Workers
from chroma3d.core.ui.report.findings import Findings
from chroma3d.core.ui.report.harmonize import harmonize_page
from chroma3d.pipelines import ReconstructSettings, reconstruct_scene
from commandline import chroma, refusal
from feedforward import write_small_network
from PIL import Image
from reconstructing import reconstruct, refused
from shoots import load, save, shot, snapshot, truth, write_grids, write_shoot, write_workspace
from webgl import chromium, visit

MARKUP = """<img src=x onerror=alert(1)> &amp; "{{ 1 }}" <script>'é.jpg"""
QUICK = "--method", "match", "--out", "out"


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(browser, path):
    return visit(browser, Path(path).resolve().as_uri(), 1100, 700)


def names(page):
    return page.locator("#cards .name").all_text_contents()


def pixels(image):
    content = base64.b64decode(image.get_attribute("src").partition(",")[2])
    return load(io.BytesIO(content)).astype(float)


@pytest.mark.slow
def test_the_harmonize_page_shows_trouble_first_and_names_as_text(browser):
    photos = write_shoot(Path("photos"), ["a.jpg", MARKUP, "c.jpg"])
    save(photos / "d.jpg", np.minimum(truth(3) * 2.2, 255).astype(np.uint8))
    save(photos / "e.jpg", np.random.default_rng(0).integers(20, 230, (60, 80, 3), dtype=np.uint8))
    (photos / os.fsdecode(b"f\xff.jpg")).write_text("no photo")
    chroma("harmonize", photos, *QUICK, "--ref", "a.jpg", "--report", "r.html", "-q", expect=1)
    with opened(browser, "r.html") as page:
        assert names(page) == ["f?.jpg", "e.jpg", "d.jpg", MARKUP, "a.jpg", "c.jpg"]
        assert page.locator("#cards .flag").all_text_contents() == [
            "failed",
            "guessed",
            "clipped",
            "reference",
        ]
        assert "You chose it" in page.inner_text("#reference")
        assert "6 matching pairs, in 3 groups" in page.inner_text("#matches")
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")

        page.click("#matches circle[data-photo='0']")
        assert page.inner_text("dialog .name") == MARKUP
        after, before = map(pixels, page.locator("dialog img").all())
        assert abs(after - truth(1)).mean() < 8 > abs(before - shot(1)).mean()
        slider, brightness = page.locator("dialog input"), []
        for key in ("End", "Home"):
            slider.press(key)
            brightness.append(np.mean(Image.open(io.BytesIO(slider.screenshot())).convert("RGB")))
        assert brightness == pytest.approx([shot(1).mean(), truth(1).mean()], abs=6)
        page.keyboard.press("Escape")
        page.fill("#search", "<SCRIPT")
        assert names(page) == [MARKUP]


@pytest.mark.slow
def test_a_large_collection_shows_its_pictures_only_as_they_are_reached(browser):
    path = save(Path("a.jpg"), shot(0)[:24, :32])
    entries = tuple(PhotoEntry(f"{number}.jpg", path) for number in range(2000))
    store = load_grids(write_grids(Path("grids"), [entry.name for entry in entries]))
    store = replace(store, settings={"method": "match", "chroma3d": "0"})
    findings = Findings(matches=[(f"{n}.jpg", f"{n + 1}.jpg", 0.5) for n in range(1999)])
    collection = Collection(Path(), entries, (), None, None, ())
    Path("r.html").write_bytes(harmonize_page(collection, entries[0], store, findings, (), Workers(), 10**6))
    with opened(browser, "r.html") as page:
        assert page.locator("#matches circle").count() == 2000
        assert len(names(page)) == 24
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
        page.locator("#cards article").nth(24).wait_for()
        assert len(names(page)) < 100
        page.fill("#search", "1999")
        assert names(page) == ["1999.jpg"]


@pytest.mark.slow
def test_the_reconstruct_page_is_the_same_for_a_scene_that_was_already_there(browser):
    shots = square.shots_of(4, 160, 120)[:3]
    town = square.write_workspace(Path("town"), shots)
    save(town / "images" / MARKUP, shot(0))
    job = town, "--out", "scene", "--ref", "view-01.jpg"
    assert "Report: scene/r.html" in reconstruct(*job, "--report", "scene/r.html").stdout
    assert "already holds" in reconstruct(*job, "--report", "later.html").stderr
    assert Path("later.html").read_bytes() == Path("scene/r.html").read_bytes()
    assert "lies among" in refused(Path(), *job, "--report", "scene/masks/r.html")
    with opened(browser, "later.html") as page:
        assert names(page) == [MARKUP, *square.names_of(shots)]
        assert f"{MARKUP} has no pose" in page.inner_text("#attention")
        assert {"Poses", "Comparing colours", "Fitting"} < set(page.locator("#stages th").all_text_contents())
        assert page.locator("#cameras g").count() == 3
        page.locator("#cameras g.reference circle").click()
        photo, render, mask = map(pixels, page.locator("dialog img").all())
        assert abs(photo - shots[1].rgb).mean() < 8
        assert 0 < abs(render - photo).mean() < 40 and mask.shape == photo.shape


@pytest.mark.slow
def test_a_scene_from_the_network_has_renders_but_no_masks():
    photos = square.write_photos(Path("photos"), square.shots_of(4, 160, 120)[:2])
    weights = write_small_network(Path("model.safetensors"))
    settings = ReconstructSettings(method="feedforward", weights=weights, report="r.html", threads=1)
    page = reconstruct_scene(photos, ref="view-00.jpg", settings=settings).report.read_text("utf-8")
    assert "The network predicted the poses" in page and "Orange" not in page
    assert re.findall(r"<figcaption[^>]*>(\w+)", page) == ["Photo", "Scene"] * 2


@pytest.mark.slow
def test_a_finished_job_still_tells_why_and_its_own_folder_may_hold_the_report():
    write_workspace(Path("town"))
    chroma("harmonize", "town", *QUICK)
    for _ in range(2):
        assert "kept 3 photos" in chroma("harmonize", "town", *QUICK, "--report", "out/r.html").stderr
    page = Path("out/r.html").read_text("utf-8")
    assert "best exposed of 3 candidates" in page and "3 matching pairs" in page


def assert_no_trace_of(folder, *files):
    for file in files:
        assert folder.name not in file.read_text("utf-8"), file


def test_nothing_that_harmonize_stores_or_shows_tells_where_the_files_are(tmp_path):
    home = tmp_path / "Jo Private"
    write_workspace(home / "town")
    (home / "town/images/raw.cr2").write_text("a note is made of this")
    (home / "town/images/broken.jpg").write_text("and a failure of this")
    save(home / "town/images/masked.jpg", shot(1))
    save(home / "masks/masked.jpg.png", np.zeros((3, 90), np.uint8))
    (home / "town/images_2").mkdir(exist_ok=True)
    (home / "town/images_2/a.jpg").write_text("a smaller copy that fails")
    reference, weights = save(home / "look.jpg", shot(0)), shutil.copy(SHIPPED, home / "net.safetensors")
    job = "harmonize", home / "town", "--out", home / "out", "--ref", reference, "--weights", weights
    for _ in ("the first time", "and with notes on what was kept"):
        result = chroma(*job, "--masks", home / "masks", "--report", home / "r.html", expect=1)
        assert str(home / "town/images/broken.jpg") in result.stderr
        assert_no_trace_of(home, home / "r.html", *(home / "out/chroma").glob("*.json"))
    page = (home / "r.html").read_text("utf-8")
    assert "<li>images: skipped" in page and "masked.jpg.png: a mask of" in page and "<li>out: kept" in page
    assert "<li>images_2/a.jpg: " in page


def test_the_notes_of_an_earlier_release_lose_their_paths_on_the_page(tmp_path):
    entry = PhotoEntry("a.jpg", save(tmp_path / "photos/a.jpg", shot(0)))
    store = replace(
        load_grids(write_grids(Path("grids"), ["a.jpg"])), settings={"method": "", "chroma3d": ""}
    )
    collection = Collection(tmp_path / "photos", (entry,), (), None, None, ())
    findings = Findings(notes=[f"{tmp_path}/photos/sparse/0: used"])
    assert b"<li>sparse/0: used" in harmonize_page(collection, entry, store, findings, (), Workers(), 10**6)


@pytest.mark.slow
def test_nothing_that_reconstruct_stores_or_shows_tells_where_the_files_are(tmp_path):
    home, shots = tmp_path / "Jo Private", square.shots_of(4, 160, 120)
    town = square.write_workspace(home / "town", shots)
    (town / "images/raw.cr2").write_text("a note is made of this")
    save(home / "masks/view-03.jpg.png", np.zeros((3, 90), np.uint8))
    options = "--ref", town / "images/view-01.jpg", "--masks", home / "masks", "--report", home / "r.html"
    reconstruct(town, "--out", home / "scene", *options, expect=1)
    assert_no_trace_of(home, home / "r.html", *(home / "scene").rglob("*.json"))
    assert "view-03.jpg.png: a mask of" in (home / "r.html").read_text("utf-8")


@pytest.mark.slow
def test_a_reference_from_elsewhere_and_no_matches():
    write_shoot(Path("photos"), ["a.jpg"])
    reference = save(Path("a.jpg"), truth(1))
    for method, words in (("match", "1 matching pair, in 1 group"), ("network", "without matches")):
        options = "--method", method, "--out", method, "--ref", reference, "--report", "new/r.html"
        chroma("harmonize", "photos", *options)
        page = Path("new/r.html").read_text("utf-8")
        assert words in page and "gave only its colours" in page


@pytest.mark.parametrize(
    ("report", "cause"),
    [
        ("photos/a.jpg", "should end in .html"),
        ("photo.html", "should end in .html"),
        ("photos/r.html", "lies inside the input"),
        ("link/r.html", "lies inside the input"),
        ("out/r.html", "lies among"),
        ("mine.html", "is not an earlier report"),
        ("folder.html", "is not an earlier report"),
        ("mine.html/r.html", "cannot be written"),
        ("r" * 300 + ".html", "too long"),
    ],
)
def test_an_unfit_place_is_refused_before_any_work(report, cause):
    write_shoot(Path("photos"))
    Path("link").symlink_to("photos")
    Path("photo.html").symlink_to("photos/a.jpg")
    Path("mine.html").write_text("<p>mine")
    Path("folder.html").mkdir()
    before = snapshot(Path())
    assert cause in refusal("harmonize", "photos", *QUICK, "--overwrite", "--report", report)
    assert snapshot(Path()) == before
