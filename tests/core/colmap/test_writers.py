"""Whoever writes a model notices when COLMAP's writer stops short, which it does without a word."""

import numpy as np
import pycolmap
import pytest
import torch
from chroma3d.core.city.dataset import read_city
from chroma3d.core.city.exporting import Workspace
from chroma3d.core.errors import Chroma3dError
from chroma3d.core.experiments.staging import write_workspace
from chroma3d.core.poses.cache import write_poses
from chroma3d.core.poses.model import Poses
from chroma3d.core.scene.sparse import encode_sparse, pinhole_model
from chroma3d.core.scene.views import Capture, View
from chroma3d.kernels.rasterize.inputs import Camera, Splats
from cities import write_city

CAMERA = Camera(torch.eye(4), 8, 8, 4, 4, 8, 8)


def scene(folder):
    encode_sparse({"a.png": CAMERA}, Splats(*map(torch.ones, [(1, 3), (1, 4), (1, 3), 1, (1, 3), (1, 0, 3)])))


def city(folder):
    write_city(folder, scenes=1)
    list(Workspace(read_city(folder)[0], seed=0).files())


def experiment(folder):
    view = View("a.png", CAMERA, np.zeros((8, 8, 3), np.uint8))
    write_workspace(folder, Capture((view,), np.ones((1, 3), np.float32), (np.array([0]),)))


def cached_poses(folder):
    write_poses(folder / "poses", Poses(pinhole_model({"a.png": CAMERA})), [])


@pytest.mark.parametrize("write", [scene, city, experiment, cached_poses])
def test_a_model_cut_short_is_an_error(tmp_path, monkeypatch, write):
    whole = pycolmap.Reconstruction.write_binary

    def cut_short(model, folder):
        whole(model, folder)
        path = tmp_path / folder / "images.bin"
        path.write_bytes(path.read_bytes()[:-1])

    monkeypatch.setattr(pycolmap.Reconstruction, "write_binary", cut_short)
    with pytest.raises(Chroma3dError, match="is the disk full"):
        write(tmp_path)
