import subprocess
import sys

import pytest

from tests.paths import ROOT


@pytest.mark.slow
def test_loading_time_and_memory_scale_linearly_with_row_count():
    """The benchmark defines the bound, and exits with a nonzero status if it is exceeded."""
    assert subprocess.run([sys.executable, ROOT / "bench/loading.py"]).returncode == 0
