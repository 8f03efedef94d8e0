import pytest

from tests.cellfed.traces.scripted import MALICIOUS_NAMES, create_scripted_run


@pytest.fixture
def run(tmp_path):
    return create_scripted_run(tmp_path / "run")


@pytest.fixture
def hostile_run(tmp_path):
    return create_scripted_run(tmp_path / "hostile", MALICIOUS_NAMES, round_count=2)
