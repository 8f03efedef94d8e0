import subprocess
import sys

from tests.paths import ROOT

GENERATOR_SCRIPT = ROOT / "scripts" / "settings_reference.py"


def test_reference_matches_schema_and_check_detects_stale_page(tmp_path):
    reference_path = tmp_path / "settings.md"

    def run_generator(*options):
        return subprocess.run([sys.executable, GENERATOR_SCRIPT, reference_path, *options], check=False).returncode

    assert run_generator() == run_generator("--check") == 0
    text = reference_path.read_text(encoding="utf-8")
    assert "| `cells` | `1` | integer ≥ 1, ≤ 1000 | The number of " in text
    reference_path.write_text(text.replace("`cells`", "`sites`"), encoding="utf-8")
    assert run_generator("--check") == 1
