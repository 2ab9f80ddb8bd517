import os
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def tmp_path():
    """In memory where possible: these tests sync thousands of files, which takes a busy disk minutes."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder)
