"""The viewer, the report, `explain`, rounds.csv and summary.json are consistent under fault injection.

Each case is a seeded run with multicast loss, subnode churn and restarts. Reproduce one with `-k seed7x`.
"""

import asyncio
import json
import random
import re
import statistics

import pytest

from cellfed.traces.explain import explain_subnode
from cellfed.viewer.report import render_report
from cellfed.viewer.run_view import RunView
from tests.cluster import Cluster
from tests.system.cells.network import MultiCellCluster

ROUND_COUNT = 8
LINK_SETTINGS = [
    {},
    {},
    {"federation.timing": "buffered", "tests.result": "losses"},
    {"uplink.access": "analog", "federation.method": "fedavg"},
]


def generate_random_settings(rng):
    settings = {
        "rounds": ROUND_COUNT,
        "seed": rng.randrange(1000),
        "model.hidden": [4],
        "data.generated.rows": 40,
        "training.iterations": 2,
        "federation.subnodes": 5,
        "federation.method": rng.choice(["adaptive", "adaptive", "individualized", "fedavg", "ditto", "local"]),
        "federation.measure_every": rng.choice([1, 1, 3]),
        "selection.policy": rng.choice(["all", "paoi", "random"]),
        "tests.every": 2,
        "tests.result": rng.choice(["losses", "silent"]),
        "tests.rule": "threshold",
        "tests.threshold_factor": 1.0,
        "attach.threshold_factor": 1.0,
        "radio": {"resource_blocks": 3, "broadcast_loss": rng.choice([0, 0.3]), "samples_per_s": 100},
    }
    return settings | rng.choice(LINK_SETTINGS)


def run_with_faults(seed, path):
    rng = random.Random(seed)
    cluster = Cluster(path, "positioning", generate_random_settings(rng))

    async def inject_faults(_):
        members, non_members = list(cluster.checked.started_ids), list(cluster.checked.shards[5:8])
        for _ in range(6):
            await asyncio.sleep(rng.uniform(0.5, 3))
            fault = rng.choice(["central", "manager", "leave", "join", "join"])
            if cluster.directory.summary.exists():
                return
            if fault in ("central", "manager"):
                await cluster.crash_node(fault)
                getattr(cluster, f"start_{fault}")()
            elif fault == "leave" and len(members) > 3:
                non_members.append(members.pop(rng.randrange(len(members))))
                cluster.tasks[non_members[-1]].cancel()
            elif non_members:
                members.append(non_members.pop(rng.randrange(len(non_members))))
                cluster.start_subnode(members[-1])

    return cluster.run(inject_faults)


def run_multi_cell_with_faults(seed, path):
    rng = random.Random(seed)
    settings = generate_random_settings(rng) | {"federation.timing": "synchronous", "uplink.access": "orthogonal"}
    settings["radio"] |= {"radius_m": 50, "mobility_m_per_s": rng.choice([0, 20, 20])}
    settings |= {
        "tests.result": "losses",
        "federation.central_nodes": 3,
        "federation.cell_capacity": rng.choice([2, 9]),
    }
    if settings["federation.method"] == "fedavg":
        settings["federation.cell_rounds"] = rng.choice([1, 3])
    cluster = MultiCellCluster(path, "positioning", settings)

    async def inject_faults(_):
        for _ in range(4):
            await asyncio.sleep(rng.uniform(0.5, 3))
            if cluster.directory.summary.exists():
                return
            if (cell := rng.randrange(4)) == 3:
                await cluster.crash_manager()
                cluster.start_manager()
            elif cell not in cluster.cell_tasks:
                cluster.start_cell(cell)
            elif len(cluster.cell_tasks) > 2 and cluster.directory.rounds.exists():
                cluster.crash_cell(cell)

    return cluster.run(inject_faults)


def build_seed_params(default_count, total_count):
    return [
        pytest.param(seed, id=f"seed{seed}x", marks=[pytest.mark.slow] * (seed >= default_count))
        for seed in range(total_count)
    ]


def get_value_at_round(changes, round_number):
    """Return the value in effect at `round_number`, given `changes` as (round, value, ...) entries in round order."""
    return next((change[1] for change in reversed(changes) if change[0] <= round_number), None)


@pytest.mark.parametrize("seed", build_seed_params(4, 100))
@pytest.mark.thorough
def test_views_are_consistent_under_fault_injection(seed, tmp_path):
    assert_views_agree(run_with_faults(seed, tmp_path))


@pytest.mark.parametrize("seed", build_seed_params(2, 40))
@pytest.mark.thorough
def test_multi_cell_views_and_map_are_consistent_under_fault_injection(seed, tmp_path):
    result = run_multi_cell_with_faults(seed, tmp_path)
    assert_views_agree(result)
    view = RunView(result.directory)
    for round_number in range(1, ROUND_COUNT + 1):
        cell_by_subnode = {
            entry["id"]: entry["cell"] for entry in view.build_map_document(round_number, None)["map"]["subnodes"]
        }
        # After the last aggregation, a subnode can re-establish in another cell than the one in which it trained.
        handovers = view._statistics.cells.handovers
        moved_ids = {entry["subnode"] for entry in handovers if entry["round"] == round_number < entry["stage"]}
        assert {
            bar["subnode"]: bar["cell"]
            for bar in view.build_round_document(round_number)["bars"]
            if bar["subnode"] in cell_by_subnode.keys() - moved_ids
        }.items() <= cell_by_subnode.items()
        for subnode_id, cell in cell_by_subnode.items():
            assert explain_subnode(view.trace_index, subnode_id, round_number)[2].verdict == f"Cell {cell}."
    assert cell_by_subnode == {
        subnode_id: entry["cell"] for subnode_id, entry in result.summary["subnodes"].items() if entry["present"]
    }


def assert_views_agree(result):
    rows, summary, view = result.rounds, result.summary, RunView(result.directory)
    learning_view = json.loads(json.dumps(view.build_learning_document(None, None, None, float("inf"))))
    (chart,), histories = learning_view["charts"], {entry["subnode"]: entry for entry in learning_view["histories"]}
    curves = {entry["subnode"]: entry["points"] for entry in chart["curves"]}

    # The models of each row are measured in the next round; those of the last row at the end of the run.
    for row in (row for row in rows if row["mean"] is not None):
        current_values = [
            value for points in curves.values() if (value := get_value_at_round(points, row["round"] + 1)) is not None
        ]
        assert dict(chart["mean"])[row["round"] + 1] == pytest.approx(row["mean"]) == statistics.fmean(current_values)
        assert dict(chart["worst"])[row["round"] + 1] == pytest.approx(row["worst"])
        if row["global_mean"] is not None:
            (global_points,) = (entry["points"] for entry in chart["references"] if "global model" in entry["words"])
            assert dict(global_points)[row["round"] + 1] == pytest.approx(row["global_mean"])
    means = {entry["name"]: entry["mean"] for entry in learning_view["metrics"]}
    assert means.pop("global_metric", None) == pytest.approx(summary["metric"]["global_mean"])
    assert means == pytest.approx({summary["metric"]["name"]: summary["metric"]["mean"], **summary["metric"]["others"]})

    members = {entry["id"] for entry in view.build_overview()["subnodes"] if entry["is_member"]}
    assert members == {subnode_id for subnode_id, entry in summary["subnodes"].items() if entry["present"]}
    for subnode_id in members:
        final_state = summary["subnodes"][subnode_id]
        assert (get_value_at_round(histories[subnode_id]["types"], ROUND_COUNT), curves[subnode_id][-1][1]) == (
            final_state["type"],
            final_state["metric"],
        )

    for row in rows:
        round_number = row["round"]
        answers = {subnode_id: explain_subnode(view.trace_index, subnode_id, round_number) for subnode_id in histories}
        # Buffered uploads span several selections, and a crashed cell does not report its selection.
        has_cell_failure = any(
            "central node was lost" in reason
            for subnode_answers in answers.values()
            for reason in subnode_answers[0].reasons
        )
        if result.scenario.federation.timing == "synchronous" and not has_cell_failure:
            assert (
                sum(subnode_answers[0].verdict == "Selected." for subnode_answers in answers.values())
                == row["selected"]
            )
            assert len(view.build_round_document(round_number)["bars"]) <= row["selected"]
        types = {
            subnode_id: model_type
            for subnode_id, entry in histories.items()
            if (model_type := get_value_at_round(entry["types"], round_number))
        }
        assert {
            subnode_id: re.match(r"\w+", answers[subnode_id][1].verdict)[0].lower() for subnode_id in types
        } == types
        present_subnodes = [
            subnode_id
            for subnode_id, entry in histories.items()
            if get_value_at_round(entry["membership"], round_number + (round_number == ROUND_COUNT))
        ]
        if types.keys() >= set(present_subnodes):  # An unselected subnode may not have received its type yet.
            assert (
                sum(types[subnode_id] == "individualized" for subnode_id in present_subnodes) == row["individualized"]
            )

    traffic, downlink_kinds = (
        {entry["kind"]: entry for entry in learning_view["traffic"]},
        ["broadcast", "multicast", "unicast", "repair"],
    )
    for column, key, kinds in (
        ("downlink_bytes", "bytes", downlink_kinds),
        ("uplink_bytes", "bytes", ["uplink"]),
        ("unicast_only_bytes", "bytes", ["all_unicast"]),
        ("airtime_s", "airtime_s", [*downlink_kinds, "uplink"]),
    ):
        total = pytest.approx(summary["totals"][column], rel=0, abs=1e-5)
        assert sum(traffic[kind][key] for kind in kinds) == total == sum(row[column] for row in rows), column

    report_data = json.loads(re.search(r'id="data">(.*?)</script>', render_report(result.directory))[1])
    assert (report_data["learning"]["charts"][0], report_data["learning"]["traffic"]) == (
        chart,
        learning_view["traffic"],
    )
    assert report_data["summary"] == summary
    for entry in report_data["explanations"]:
        verdicts = [answer.verdict for answer in explain_subnode(view.trace_index, entry["subnode"], ROUND_COUNT)]
        assert [answer["verdict"] for answer in entry["answers"]] == verdicts
