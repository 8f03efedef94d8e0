"""Runs `docker compose` as a user would, under a unique project name per test."""

import json
import os
import secrets
import subprocess

from tests.paths import ROOT
from tests.system.hosts.waiting import wait_until

NODES = ("central-node", "ai-mgmt-node", "subnode")
# A run with a finite round count could finish before the test's checks on a slow machine.
UNBOUNDED_ROUNDS = "rounds=100000"


class ComposeProject:
    def __init__(self):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("CELLFED_", "COMPOSE_"))}
        self.environment = inherited | {
            "COMPOSE_PROJECT_NAME": f"cellfed-test-{secrets.token_hex(3)}",
            "COMPOSE_FILE": "docker-compose.yml",
            "COMPOSE_DISABLE_ENV_FILE": "1",
            "CELLFED_IMAGE": "cellfed:test",
            "CELLFED_VIEWER_PORT": "0",
            "CELLFED_SET": f"{UNBOUNDED_ROUNDS} federation.min_round_s=1",
        }

    def run_docker(self, *arguments, check=True):
        process = subprocess.run(
            ["docker", *arguments],
            cwd=ROOT,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert not (check and process.returncode), f"docker {' '.join(arguments)}\n{process.stdout}{process.stderr}"
        return process.stdout

    def run_compose(self, line, *arguments, check=True):
        return self.run_docker("compose", *line.split(), *arguments, check=check)

    def inspect_containers(self, *services):
        return json.loads(self.run_docker("inspect", *self.run_compose("ps --all --quiet", *services).split()))

    def get_status(self):
        """Return the status of the newest run, or {} if it has none yet."""
        return json.loads(self.run_compose("exec viewer cellfed status --json", check=False) or "{}")

    def read_trace(self, *filters):
        lines = self.run_compose("exec viewer cellfed trace --format jsonl", *filters).splitlines()
        return [json.loads(line) for line in lines]

    def list_runs(self):
        return self.run_compose("exec viewer ls /runs").split()

    def get_viewer_address(self):
        """Wait until the viewer is healthy, and return its address."""
        wait_until(lambda: self.inspect_containers("viewer")[0]["State"]["Health"]["Status"] == "healthy", "the viewer")
        return self.run_compose("port viewer 8080").strip()

    def wait_for_round(self, round=1, member_count=0):
        def get_status_if_reached():
            status = self.get_status()
            present = [subnode for subnode, entry in status.get("subnodes", {}).items() if entry["present"]]
            return status.get("round", 0) >= round and len(present) >= member_count and status

        return wait_until(get_status_if_reached, f"round {round} with {member_count} members")

    def wait_for_new_round(self, member_count):
        """Wait for a round with `member_count` members that starts after this call."""
        return self.wait_for_round(self.wait_for_round()["round"] + 2, member_count)

    def wait_for_exit(self, nodes=NODES):
        """Wait until `nodes` have exited, and return their exit codes."""
        wait_until(
            lambda: all(container["State"]["Status"] == "exited" for container in self.inspect_containers(*nodes)),
            "the end",
        )
        return {container["State"]["ExitCode"] for container in self.inspect_containers(*nodes)}

    def crash_service(self, service):
        """Kill the child of the init process of `service`. Docker treats `docker kill` as a deliberate stop."""
        (before,) = self.inspect_containers(service)
        self.run_compose(f"exec {service} sh -c", "kill -9 $(cat /proc/1/task/1/children)", check=False)

        def has_restarted():
            (after,) = self.inspect_containers(service)
            return after["RestartCount"] > before["RestartCount"] and after["State"]["Status"] == "running"

        wait_until(has_restarted, f"the restart of {service}")
