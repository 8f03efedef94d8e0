"""Runs the real nodes on the virtual clock, with methods to crash them and to modify their messages."""

import asyncio
import json

import numpy as np

from ai_mgmt_node.service.node import ManagementNode
from cellfed.api.results import Result
from cellfed.runtime.output_directories import create_run_directory
from cellfed.runtime.preflight.scenario_checks import check_scenario
from cellfed.runtime.simulator import run_on_virtual_clock
from cellfed.scenarios import load_scenario
from cellfed_core.data.sources import build_array_source
from cellfed_core.transport.link import LinkClosedError
from cellfed_core.transport.memory import MemoryBroadcastBus, MemoryServer
from central_node.node import CentralNode
from subnode.client.host import Host
from subnode.client.node import Subnode
from subnode.execution.cohort import InlineBackend
from subnode.execution.executor import CohortExecutor

LINEAR = {
    "rounds": 3,
    "data": {"task": "regression"},
    "model": {"structure": "svm"},
    "federation": {"server_momentum": 0, "measure_every": 0},
    "training": {"schedule": "constant", "learning_rate": 0.2},
    "tests": {"every": 0, "threshold": 1.0, "anomaly_factor": 0},
}


def make_linear_data(slopes, row_count=60):
    """Return `row_count` rows per subnode: the target is its entry in `slopes` times the first feature, plus noise."""
    rng = np.random.default_rng(0)
    features = {name: rng.choice([-1.0, 1.0], (row_count, 2)) for name in slopes}
    return {
        name: (x, slopes[name] * x[:, :1] + 0.05 * rng.standard_normal((row_count, 1))) for name, x in features.items()
    }


class InterceptedLink:
    """A subnode's link on which `transform` maps each outgoing message to any number of messages."""

    def __init__(self, link, transform):
        self._link, self._transform = link, transform
        self.receive_message, self.limit_payload, self.close = link.receive_message, link.limit_payload, link.close

    async def send(self, message):
        for transformed_message in self._transform(message):
            await self._link.send(transformed_message)


class Cluster:
    def __init__(self, path, scenario="echo", settings=None, data=None, supervised=False):
        loaded_scenario = load_scenario(scenario, settings)
        self.checked = check_scenario(
            loaded_scenario,
            data and build_array_source(data, loaded_scenario.get_loading_settings(), loaded_scenario.seed),
            live=False,
        )
        self.directory = create_run_directory(self.checked.scenario, "test", path / "run")
        self.supervised = self.checked.started_ids if supervised else ()
        self.broadcast_bus, self.servers, self.tasks, self.handler_errors = MemoryBroadcastBus(), {}, {}, []

    def run(self, during=None, start=None, timeout_s=1e6):
        """Run to completion. `start` lists the initially started subnodes; the coroutine function `during` runs
        concurrently.
        """

        async def main():
            self.executor = CohortExecutor(InlineBackend(1), virtual_clock=True)
            self.start_manager()
            self.start_central()
            for subnode in self.checked.started_ids if start is None else start:
                self.start_subnode(subnode)
            async with asyncio.timeout(timeout_s):
                if during:
                    await during(self)
                await self.training

        with self.directory.hold_lock():
            run_on_virtual_clock(main)
        if self.handler_errors:
            raise self.handler_errors[0]
        return Result(self.directory.path)

    def _create_server(self, accept):
        """Return a server that records exceptions from `accept`, which the server would otherwise suppress."""

        async def accept_and_record_errors(link):
            try:
                await accept(link)
            except Exception as error:
                self.handler_errors.append(error)

        return MemoryServer(accept_and_record_errors)

    def start_manager(self):
        self.manager = ManagementNode(lambda _: self.directory.checkpoint / "manager")
        self.servers["manager"] = self._create_server(self.manager.serve_link)

    def start_central(self):
        checked = self.checked
        self.central = CentralNode(
            checked.scenario,
            self.directory,
            checked.shards,
            checked.initial_count,
            self.create_connector("manager"),
            self.broadcast_bus,
            is_live=False,
            supervised_subnodes=self.supervised,
        )
        self.servers["central"] = self._create_server(self.central.accept_link)
        self.training = asyncio.create_task(self.central.run())

    def start_subnode(self, subnode="", wrap_link=lambda link: link, **settings):
        async def open_link():
            return wrap_link(await self.create_connector("central")())

        settings = {
            "source": self.checked.source,
            "state_directory": self.directory.checkpoint / "subnodes",
            **settings,
        }
        host = Host(
            open_link, self.broadcast_bus, self.executor, connect_timeout_s=1e5, reconnect_timeout_s=1e5, **settings
        )
        task = self.tasks[subnode] = asyncio.create_task(Subnode(host, subnode).run())
        task.add_done_callback(lambda finished_task: finished_task.cancelled() or finished_task.exception())
        return task

    async def crash_node(self, node):
        if node == "central":
            self.training.cancel()
            await asyncio.wait([self.training])
        self.servers.pop(node).stop()

    def create_connector(self, node):
        async def open_link():
            if node not in self.servers:
                raise LinkClosedError(f"the {node} is down")
            return await self.servers[node].open_link()

        return open_link

    async def wait_for_round(self, round_number):
        while not (self.central.last_status and self.central.get_status()["round"] >= round_number - 1):
            await asyncio.sleep(0.001)


def read_model_bytes(directory):
    """Return the tensor bytes by file and tensor name. Raw files differ in the order of their metadata."""
    from safetensors.numpy import load_file

    files = sorted((directory / "models").iterdir())
    assert files
    return {file.name: {name: tensor.tobytes() for name, tensor in load_file(file).items()} for file in files}


def read_trace_records(directory):
    return [json.loads(line) for line in (directory / "trace.jsonl").read_text().splitlines()]
