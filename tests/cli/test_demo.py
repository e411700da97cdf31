import re

from chroma3d.cli.demo import main
from PIL import Image


def test_the_demo_harmonizes_offline_and_can_be_run_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    picture = tmp_path / "demo" / "before-after.png"
    for _ in range(2):
        picture.unlink(missing_ok=True)
        main()
        before, after = map(float, re.findall(r"([\d.]+) dB", capsys.readouterr().out))
        assert before < 20 and after > 30
        with Image.open(picture) as image:
            assert image.width > 1000
