import pytest

import cellfed
from tests.central_node.privacy.runs import FixedUpdateMethod


@pytest.fixture
def fixed_update_settings(monkeypatch):
    monkeypatch.setitem(cellfed.method.entries, "planted", FixedUpdateMethod)
    return {"federation.method": "planted"}
