import pytest

from support.in_process import InProcess


@pytest.fixture
def here(tmp_path, cache):
    """The command runs in this process, and only its trials in others."""
    return InProcess(tmp_path, cache)
