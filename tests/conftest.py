import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of real photos that CHROMA3D_TEST_DATA names."""
    folder = os.environ.get("CHROMA3D_TEST_DATA")
    if not folder:
        pytest.skip("CHROMA3D_TEST_DATA does not name a folder of real photos")
    return Path(folder)
