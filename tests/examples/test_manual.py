"""The code snippets in docs/python.md run unmodified."""

import re
import subprocess
import sys

import pytest

from cellfed import Result
from tests.paths import ROOT

MANUAL = ROOT / "docs/python.md"
COMMENT_SETTING_PATTERN = r'# ([\w.]+) = "(\w+)"'


def test_manual_snippets_train_predict_and_register_plugins(tmp_path):
    training, plain_torch, custom_code = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    settings = dict(re.findall(COMMENT_SETTING_PATTERN, custom_code)) | {"rounds": 5}
    script = f"{training}{plain_torch}{custom_code}cellfed.simulate(data=data, set={settings}, out='own')"
    stdout = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout

    cellfed_prediction, torch_prediction = (float(line.strip(b"[]")) for line in stdout.splitlines()[-2:])
    assert cellfed_prediction == pytest.approx(torch_prediction) == pytest.approx(3, abs=0.3)
    custom_result = Result(tmp_path / "own")
    assert (custom_result.summary["metric"]["name"], custom_result.summary["policy"]) == ("mae", "stalest")
    assert {record["fields"]["rule"] for record in custom_result.trace("TypeDecision")} == {"clear_gain"}
