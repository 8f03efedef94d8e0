import logging
import sys
import time

from cellfed.cli.display import SilentDisplay
from cellfed.runtime.launcher.processes import ChildProcess

SERVICE_SCRIPT = """
import logging
from cellfed.runtime.process import run_service

async def main():
    logging.getLogger("cellfed").info("ue-1 left: it was rejected")
    logging.getLogger("cellfed").warning("100% of Redis is unreachable")

run_service(main())
"""


def test_child_process_log_records_preserve_their_level(caplog):
    caplog.set_level(logging.INFO, "cellfed")
    child = ChildProcess("service", [sys.executable, "-c", SERVICE_SCRIPT], SilentDisplay().log_line)
    while child.get_exit_status() is None:
        time.sleep(0.01)
    child.kill()
    assert [(record.levelname, record.getMessage()) for record in caplog.records] == [
        ("INFO", "ue-1 left: it was rejected"),
        ("WARNING", "100% of Redis is unreachable"),
    ]
