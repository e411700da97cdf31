"""A run in version 1 of the formats, after 2 of 4 steps. Every release must go on reading it."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from chroma3d.core.errors import InputError
from chroma3d.core.io.fingerprint import JobInputs
from chroma3d.core.io.output_folder import OutputKind
from chroma3d.core.io.tensors import read_tensors
from chroma3d.core.models.chroma.model import init_chroma, stored_parameters
from chroma3d.core.models.chroma.weights import load_network
from chroma3d.core.training.chroma import CHROMA_TRAIN_PRESETS, ChromaTrainer
from chroma3d.core.training.distributed import DistributedContext
from chroma3d.core.training.run import (
    CHECKPOINT,
    MANIFEST,
    WEIGHTS,
    load_checkpoint,
    open_run,
    weights_digest,
)

RUN, CONTEXT = Path(__file__).with_name("version-1"), DistributedContext(torch.device("cpu"))
JOB = json.loads((RUN / MANIFEST).read_text())["job"]


def open_copy(folder):
    return open_run(folder, OutputKind.CHROMA_RUN, JOB, JobInputs(), CONTEXT, overwrite=False)


def test_a_stored_runs_three_files_are_read_and_agree(tmp_path):
    network = load_network(RUN / WEIGHTS)
    assert JOB["architecture"] == asdict(network.config)
    trainer = ChromaTrainer(init_chroma(network.config), CHROMA_TRAIN_PRESETS["small"], CONTEXT)
    with open_copy(shutil.copytree(RUN, tmp_path / "run")) as run:
        load_checkpoint(run.checkpoint, trainer.load_state_dict)
    assert trainer.steps_done == 2
    torch.testing.assert_close(trainer.model.state_dict(), network.state_dict(), atol=1e-3, rtol=0)
    torch.testing.assert_close(trainer.state_dict(), read_tensors(RUN / CHECKPOINT), atol=0, rtol=0)


def test_a_run_of_a_later_version_is_refused(tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    (run / MANIFEST).write_text((RUN / MANIFEST).read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(InputError, match="version 2"), open_copy(run):
        pass


def test_the_shipped_weights_have_the_digest_that_stored_runs_record():
    """It covers the parameters' order, by which a checkpoint numbers the optimizer's state."""
    digest = weights_digest(stored_parameters(load_network()))
    assert digest == "aca417da0e1f3e3c9d2c01f7d93ad18e02ba9cb9c1b185c96f28b7c6d0d30029"
