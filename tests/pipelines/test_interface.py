"""A program written against a release keeps working in every later one."""

import runpy
from pathlib import Path
from types import SimpleNamespace

interface = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "tools/interface.py"))
PROMISED = interface.PROMISED.read_text(encoding="utf-8").splitlines()


def test_every_released_command_flag_function_and_field_is_still_there():
    offered = interface.offered()
    assert [line for line in PROMISED if not interface.is_kept(line, offered)] == []


def test_whatever_is_new_was_made_public_on_purpose():
    assert interface.offered() <= set(PROMISED), "run tools/interface.py"


def test_the_command_reference_is_current():
    assert interface.REFERENCE.read_text(encoding="utf-8") == interface.reference(), "run tools/interface.py"
