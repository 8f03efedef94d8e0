"""Seeded runs in which a node crashes at a step of a handover or of a round. Replay one with `-k seed123x`."""

import asyncio
import itertools
import random

import pytest

import cellfed
from cellfed_core.methods.registry import methods
from cellfed_core.protocol import pb
from tests.cluster import read_model_bytes, read_trace_records
from tests.system.cells.network import MultiCellCluster, list_handovers

ROUND_COUNT, SUBNODE_COUNT = 10, 6
FAST_MOBILITY_RADIO = {
    "environment": "umi",
    "radius_m": 60,
    "mobility_m_per_s": 30,
    "samples_per_s": 20,
    "speed_spread": 2,
    "min_bps_per_hz": 1e-6,  # no outage, so that all subnodes train
}
MOBILITY_SETTINGS = {
    "rounds": ROUND_COUNT,
    "federation.subnodes": SUBNODE_COUNT,
    "federation.central_nodes": 3,
    "radio": FAST_MOBILITY_RADIO,
}
MOBILITY_SETTINGS |= {"model.megabytes": 0.0004}

# Each step of the diagram in central_node/handover/procedure.py, as the message about to be sent or just received.
HANDOVER_STEPS = {
    "request-leaves": ("cell", "send", pb.HandoverRequest),
    "request-arrives": ("cell", "receive", pb.HandoverRequest),
    "acknowledgement-leaves": ("cell", "send", pb.HandoverAcknowledgement),
    "acknowledgement-arrives": ("cell", "receive", pb.HandoverAcknowledgement),
    "command-arrives": ("subnode", "receive", pb.HandoverCommand),
    "join-leaves": ("subnode", "send", pb.JoinRequest),
    "join-waits": ("subnode", "send", pb.JoinRequest),
    "configuration-arrives": ("subnode", "receive", pb.ResourceConfiguration),
    "complete-leaves": ("cell", "send", pb.HandoverComplete),
    "release-arrives": ("cell", "receive", pb.ContextRelease),
}
CRASH_TARGETS = ("source", "target", "manager", "subnode")
# Delay of each CellReport: a subnode's join waits this long at the target cell before the target is told to admit it.
REPORT_DELAY_S = 0.01
TIER_SETTINGS = {"relayed": {"backhaul.sums": False}, "summed": {}, "two-tiers": {"federation.cell_rounds": 3}}


@pytest.fixture
def round_counts(monkeypatch):
    """Return each subnode's round count from its local state, which is rolled back for rounds that did not count."""
    final_counts = {}

    class RoundCountingMethod(cellfed.Method):
        def train(self, local, received):
            local.state["rounds"] = local.state.get("rounds", 0) + 1
            return super().train(local, received)

        def finish(self, local, received):
            final_counts[local.id] = local.state.get("rounds", 0)
            return received["model"]

    monkeypatch.setitem(methods.entries, "counting", RoundCountingMethod)
    return final_counts


class ObservedLink:
    def __init__(self, link, on_message):
        self._link, self._on_message, self.limit_payload, self.close = link, on_message, link.limit_payload, link.close

    async def send(self, message):
        self._on_message("send", message.body)
        await asyncio.sleep(REPORT_DELAY_S * isinstance(message.body, pb.CellReport))
        await self._link.send(message)

    async def receive_message(self):
        message = await self._link.receive_message()
        self._on_message("receive", message.body)
        await asyncio.sleep(0)
        return message


class CrashInjector:
    def __init__(self, path, settings, rng, supervised=False):
        self.cells = MultiCellCluster(
            path, "echo", MOBILITY_SETTINGS | {"federation.method": "counting"} | settings, supervised=supervised
        )
        self.rng, self.crash_count, self.max_serving_cells, self._restarts = rng, 0, 0, []
        self.on_message = lambda node, name, direction, body: None
        self.cells.wrap_manager_link = lambda cell, link: ObservedLink(
            link, lambda *event: self._on_message("cell", cell, *event)
        )

    def _on_message(self, *event):
        self.max_serving_cells = max(self.max_serving_cells, *self.cells.count_serving_cells().values(), 0)
        if not self.cells.directory.summary.exists():
            self.on_message(*event)

    def start_subnode(self, subnode):
        self.cells.start_subnode(
            subnode, lambda link: ObservedLink(link, lambda *event: self._on_message("subnode", subnode, *event))
        )

    def crash(self, crash_target):
        """Crash `crash_target` (a cell index, a subnode id or "manager"), and restart it after a random delay."""
        cells, pause_s = self.cells, self.rng.choice([0.01, 0.5, 3])
        if isinstance(crash_target, int) and crash_target in cells.cell_tasks:
            cells.crash_cell(crash_target)
            restart = lambda: cells.start_cell(crash_target)  # noqa: E731
        elif crash_target == "manager" and crash_target in cells.servers:
            cells.training.cancel()
            cells.servers.pop(crash_target).stop()
            restart = cells.start_manager
        elif crash_target in cells.tasks and cells.tasks[crash_target].cancel() and cells.tasks.pop(crash_target):
            restart, pause_s = lambda: self.start_subnode(crash_target), min(pause_s, 0.5)
        else:
            return
        self.crash_count += 1
        self._restarts.append(asyncio.get_running_loop().call_later(pause_s, restart))

    def run_to_completion(self):
        async def wait_for_completion(cells):
            for subnode in cells.checked.started_ids:
                self.start_subnode(subnode)
            while not cells.training.done() or cells.training.cancelled():
                await asyncio.sleep(0.05)

        return self.cells.run(wait_for_completion, start=[], timeout_s=1000)

    def crash_at(self, step, crash_target):
        """Crash `crash_target` at `step` of one of the first three handovers."""
        requests, countdown = {}, itertools.count(self.rng.randrange(3), -1)

        def on_message(node, name, direction, body):
            if isinstance(body, pb.HandoverRequest):
                requests[body.subnode] = body
            subnode = name if node == "subnode" else getattr(body, "subnode", None)
            if (node, direction, type(body)) == HANDOVER_STEPS[step] and subnode in requests and next(countdown) == 0:
                request = requests[subnode]
                node_id = {"source": request.source, "target": request.target, "subnode": subnode}.get(
                    crash_target, crash_target
                )
                if step == "join-waits":
                    asyncio.get_running_loop().call_later(REPORT_DELAY_S / 2, self.crash, node_id)
                else:
                    self.crash(node_id)

        self.on_message = on_message


def assert_invariants(injector, result, round_counts):
    """Assert that no subnode is lost, served by two cells or counted twice, and that the trace is ordered by time."""
    counted = {}
    for record in result.trace():
        if record["message"] == "Resumed":
            counted = {round: ids for round, ids in counted.items() if round <= record["fields"]["finished_rounds"]}
        elif record["message"] == "Aggregation":
            counted.setdefault(record["round"], []).extend(record["destinations"])
    subnodes = result.summary["subnodes"]

    assert [row["round"] for row in result.rounds] == sorted(counted) == list(range(1, ROUND_COUNT + 1))
    assert len(subnodes) == SUBNODE_COUNT and all(entry["present"] and entry["model"] for entry in subnodes.values())
    assert injector.max_serving_cells == 1
    assert all(len(ids) == len(set(ids)) for ids in counted.values())
    assert round_counts == {subnode: sum(subnode in ids for ids in counted.values()) for subnode in subnodes}
    assert min(round_counts.values()) >= ROUND_COUNT - 2 * injector.crash_count
    times = [record["time"] for record in read_trace_records(result.directory.path)]
    assert times == sorted(times)


CASES = list(itertools.product(HANDOVER_STEPS, CRASH_TARGETS))
DEFAULT_SEEDS = [step * len(CRASH_TARGETS) + step % len(CRASH_TARGETS) for step in range(len(HANDOVER_STEPS))]


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(n, id=f"seed{n}x", marks=[pytest.mark.slow] * (n not in DEFAULT_SEEDS))
        for n in range(12 * len(CASES))
    ],
)
def test_crash_at_any_handover_step_loses_no_subnode(seed, tmp_path, round_counts):
    rng, (step, crash_target) = random.Random(seed), CASES[seed % len(CASES)]
    injector = CrashInjector(
        tmp_path, {"seed": seed} | rng.choice(list(TIER_SETTINGS.values())), rng, supervised=rng.random() < 0.3
    )
    injector.crash_at(step, crash_target)
    result = injector.run_to_completion()

    assert injector.crash_count == 1
    assert_invariants(injector, result, round_counts)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, id=f"seed{n}x", marks=[pytest.mark.slow] * (n >= 2)) for n in range(400)]
)
def test_crashes_at_random_messages_lose_no_subnode(seed, tmp_path, round_counts):
    rng = random.Random(seed)
    settings = {"seed": seed, "downlink.form": rng.choice(["weights", "difference"])} | rng.choice(
        list(TIER_SETTINGS.values())
    )
    injector = CrashInjector(tmp_path, settings, rng, supervised=rng.random() < 0.3)

    def on_message(node, name, direction, body):
        if injector.crash_count < 5 and rng.random() < 0.004:
            injector.crash(rng.choice([0, 1, 2, 0, 1, 2, "manager"]))

    injector.on_message = on_message
    assert_invariants(injector, injector.run_to_completion(), round_counts)


@pytest.mark.parametrize(
    "tiers",
    [pytest.param(tier_name, marks=[pytest.mark.slow] * (tier_name != "two-tiers")) for tier_name in TIER_SETTINGS],
)
def test_restarts_of_the_management_node_leave_the_models_and_the_handovers_unchanged(tiers, tmp_path):
    settings = MOBILITY_SETTINGS | {"federation.method": "fedavgm", "uplink.compression": "topk"} | TIER_SETTINGS[tiers]
    baseline = MultiCellCluster(tmp_path / "calm", "echo", settings).run()

    async def restart_manager(cells):
        for round in (3, 5, 8):
            await cells.wait_for_round(round)
            await cells.crash_manager()
            cells.start_manager()

    restarted = MultiCellCluster(tmp_path / "disturbed", "echo", settings).run(restart_manager)

    assert len(list(restarted.trace("Resumed"))) == 3
    assert read_model_bytes(restarted.directory.path) == read_model_bytes(baseline.directory.path)
    assert {str(entry) for entry in list_handovers(restarted)} == {str(entry) for entry in list_handovers(baseline)}


@pytest.mark.parametrize("radio", [FAST_MOBILITY_RADIO, None], ids=["with-a-radio", "without"])
def test_training_continues_until_a_crashed_central_node_rejoins(radio, tmp_path):
    async def crash_and_restart_cell(cells):
        await cells.wait_for_round(3)
        cells.crash_cell(1)
        await cells.wait_for_round(7)
        assert cells.central.get_status()["cells"]["1"] == {"live": False, "subnodes": 0}
        cells.start_cell(1)

    result = MultiCellCluster(tmp_path, "echo", MOBILITY_SETTINGS | {"radio": radio, "seed": 2}).run(
        crash_and_restart_cell
    )

    handover_records = list_handovers(result)
    assert {entry["outcome"] for entry in handover_records} == {"completed"}
    assert {entry["source"] for entry in handover_records if entry["cause"] == "reestablishment"} == {1}
    assert [record["round"] for record in result.trace("Selection", node="central-node-1")][-1] > 7
    assert [row["selected"] for row in result.rounds][3:] == [SUBNODE_COUNT] * (ROUND_COUNT - 3)


def test_the_run_waits_while_every_central_node_is_dead(tmp_path):
    async def crash_all_cells(cells):
        await cells.wait_for_round(3)
        for cell in range(3):
            cells.crash_cell(cell)
        await asyncio.sleep(60)
        assert cells.central.get_status()["waiting_for"] == "a central node"
        cells.start_cell(2)

    result = MultiCellCluster(tmp_path, "echo", MOBILITY_SETTINGS).run(crash_all_cells)

    assert {(entry["cell"], entry["present"]) for entry in result.summary["subnodes"].values()} == {(2, True)}


def test_subnodes_rebalance_over_sequentially_restarted_cells(tmp_path):
    """Cell 2 restarts first and admits all subnodes. The other cells restart before the next round."""
    cells = MultiCellCluster(tmp_path, "echo", MOBILITY_SETTINGS | {"radio": None})
    script = [(pb.CELL_STEP_PLAY, (0, 1, 2), (2,)), (pb.CELL_STEP_RECEIVE, (), (0, 1))]

    def on_message(direction, body):
        if script and isinstance(body, pb.CellCommand) and (body.finished_rounds, body.step) == (2, script[0][0]):
            _, crashed, started = script.pop(0)
            for cell in crashed:
                cells.crash_cell(cell)
            for cell in started:
                cells.start_cell(cell)

    cells.wrap_manager_link = lambda cell, link: ObservedLink(link, on_message)
    result = cells.run()

    assert not script
    assert [entry["cell"] for entry in result.subnodes] == [0, 1, 2] * 2
