"""Several real central nodes on the virtual clock, with methods to crash each one."""

import asyncio
from collections import Counter

import numpy as np
from safetensors.numpy import load_file

from ai_mgmt_node.cells.leader import MultiCellCoordinator
from ai_mgmt_node.federation.cell_tier import CellTier
from cellfed_core.tracing.writer import format_central_name
from central_node.backhaul.node import CellNode
from tests.cluster import Cluster


class MultiCellCluster(Cluster):
    """`start_central` starts every cell. `wrap_manager_link` wraps a central node's link to the management node."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.nodes, self.cell_tasks, self.wrap_manager_link = {}, {}, lambda cell, link: link

    def start_manager(self):
        checked_scenario = self.checked
        self.central = MultiCellCoordinator(
            checked_scenario.scenario,
            self.directory,
            checked_scenario.shards,
            checked_scenario.initial_count,
            is_live=False,
            supervised_subnodes=self.supervised,
        )
        self.servers["manager"] = self._create_server(self.central.serve_link)
        self.training = asyncio.create_task(self.central.run())

    def start_central(self):
        for cell in range(self.checked.scenario.federation.central_nodes):
            self.start_cell(cell)

    def start_cell(self, cell):
        async def connect_manager():
            return self.wrap_manager_link(cell, await self.create_connector("manager")())

        def record_crash(task):
            if not task.cancelled() and task.exception():
                self.handler_errors.append(task.exception())

        state_directory = self.directory.checkpoint / f"cell-{cell}"
        node = self.nodes[cell] = CellNode(
            cell,
            format_central_name(cell),
            connect_manager,
            self.broadcast_bus,
            lambda _: state_directory,
            CellTier,
            live=False,
        )
        self.servers[node.address] = self._create_server(node.accept_link)
        self.cell_tasks[cell] = asyncio.create_task(node.run())
        self.cell_tasks[cell].add_done_callback(record_crash)

    def crash_cell(self, cell):
        """Stop `cell` immediately, like a killed process: it sends no further message."""
        if task := self.cell_tasks.pop(cell, None):
            if attempt := self.nodes[cell].connection:
                attempt.close()
            task.cancel()
            self.servers.pop(format_central_name(cell)).stop()

    async def crash_manager(self):
        self.training.cancel()
        self.servers.pop("manager").stop()
        await asyncio.wait([self.training])

    def create_connector(self, node):
        return super().create_connector(format_central_name(0) if node == "central" else node)

    def start_subnode(self, subnode="", wrap_link=lambda link: link, **settings):
        async def connect_to(address):
            return wrap_link(await self.create_connector(address)())

        return super().start_subnode(subnode, wrap_link, connect_to=connect_to, **settings)

    def count_serving_cells(self):
        """Return, by subnode id, the number of central nodes that have it as an active member."""
        attempts = (self.nodes[cell].connection for cell in self.cell_tasks)
        return Counter(
            subnode_id
            for attempt in attempts
            if attempt and attempt.steps
            for subnode_id in attempt.steps.registry.active
        )


def compute_max_model_difference(first, second):
    """Return the maximum absolute weight difference between the run directories `first` and `second`."""
    names = sorted(path.name for path in (first / "models").iterdir())
    assert names and names == sorted(path.name for path in (second / "models").iterdir())
    pairs = ((load_file(first / "models" / name), load_file(second / "models" / name)) for name in names)
    return max(
        float(np.abs(first_tensors[key] - second_tensors[key]).max())
        for first_tensors, second_tensors in pairs
        for key in first_tensors
    )


def list_handovers(result):
    return [{"subnode": record["destinations"][0], **record["fields"]} for record in result.trace("Handover")]
