"""Network namespaces that emulate machines. Their only routes are the veth links that a test creates."""

import os
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.paths import ROOT
from tests.requirements import skip_unless

CELLFED_COMMAND = (sys.executable, "-m", "cellfed")


def run_ip_command(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


class Machine:
    def __init__(self, home: Path):
        self.home, self.namespace = home, f"cellfed-{secrets.token_hex(4)}"
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(home), "CELLFED_STATE": str(home / "state")}
        self.environment["PYTHONPATH"] = str(ROOT)
        self.processes = []

    def run(self, *arguments, check=True):
        completed = subprocess.run(**self._build_process_options(arguments), capture_output=True, text=True)
        assert not (check and completed.returncode), f"{arguments}\n{completed.stdout}{completed.stderr}"
        return completed

    def start(self, *arguments):
        with (self.home / f"{len(self.processes)}.log").open("w") as log:
            self.processes.append(subprocess.Popen(**self._build_process_options(arguments), stdout=log, stderr=log))
        return self.processes[-1]

    def connect_to(self, peer, network):
        """Connect to `peer` with a veth pair and return its name. The addresses are `network`.1 here and `network`.2
        there.
        """
        interface = f"to{secrets.token_hex(4)}"
        run_ip_command(
            f"-n {self.namespace} link add {interface} type veth peer name {interface} netns {peer.namespace}"
        )
        for host_number, machine in enumerate((self, peer), 1):
            run_ip_command(f"-n {machine.namespace} address add {network}.{host_number}/24 dev {interface}")
            run_ip_command(f"-n {machine.namespace} link set {interface} up")
        return interface

    def _build_process_options(self, arguments):
        command = ["ip", "netns", "exec", self.namespace, *map(str, arguments)]
        return {"args": command, "cwd": self.home, "env": self.environment, "stdin": subprocess.DEVNULL}


@contextmanager
def create_machine(home: Path):
    skip_unless(
        sys.platform == "linux" and os.geteuid() == 0 and shutil.which("ip"), "needs root on Linux, and iproute2"
    )
    home.mkdir()
    instance = Machine(home)
    run_ip_command(f"netns add {instance.namespace}")
    try:
        run_ip_command(f"-n {instance.namespace} link set lo up")
        yield instance
    finally:
        for process in reversed(instance.processes):
            process.kill()
            process.wait()
        run_ip_command(f"netns delete {instance.namespace}")
        for log in sorted(home.glob("*.log")):
            print(f"--- {log}", *log.read_text().splitlines()[-15:], sep="\n")
