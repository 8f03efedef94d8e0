import pytest

import cellfed


@pytest.fixture(autouse=True)
def _unregister_custom_methods():
    registered_names = set(cellfed.method.entries)
    yield
    for name in cellfed.method.entries.keys() - registered_names:
        del cellfed.method.entries[name]
