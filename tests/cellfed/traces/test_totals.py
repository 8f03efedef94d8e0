"""Tests of the aggregated values that the charts display."""

import math

import pytest

from cellfed.traces.curves import (
    MAX_POINTS,
    aggregate_member_metric,
    build_subnode_curve,
    read_round_rows,
    subsample_stages,
)
from cellfed.traces.reader import TraceFile
from cellfed.traces.statistics import TraceStatistics
from cellfed.traces.timeline import build_round_timeline
from cellfed.traces.trace_index import TraceIndex
from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME
from tests.cellfed.traces.scripted import MODEL_BYTES, append_trace


def compute_counters(run_directory):
    counters = TraceStatistics()
    counters.read_new_records(TraceFile(run_directory.trace))
    return counters


def snapshot_counters(counters):
    stages = sorted(counters.measured_stages)
    subnode_histories = {
        name: (history.types, build_subnode_curve(history, "rmse", stages))
        for name, history in counters.histories.items()
    }
    return counters.traffic.get_totals(), subnode_histories


def test_a_multicast_counts_once_and_all_unicast_counts_its_receivers(run):
    bytes_by_kind = {total["kind"]: total["bytes"] for total in compute_counters(run).traffic.get_totals()}
    assert bytes_by_kind["broadcast"] == 40
    assert bytes_by_kind["multicast"] == 3 * MODEL_BYTES
    assert bytes_by_kind["unicast"] == 3 * (MODEL_BYTES + 4 * 40)
    assert bytes_by_kind["all_unicast"] == 4 * 40 + 3 * 4 * (MODEL_BYTES + 40)
    assert bytes_by_kind["uplink"] == 4 * 40 + 3 * 4 * (MODEL_BYTES + 40)


def test_counting_in_slices_gives_the_same_totals(run):
    counters, trace, slice_count = TraceStatistics(), TraceFile(run.trace), 0
    while counters.offset < trace.end_offset:
        counters.read_new_records(trace, budget_s=-1)
        slice_count += 1
    assert slice_count > 10
    assert snapshot_counters(counters) == snapshot_counters(compute_counters(run))


def test_a_replayed_round_counts_once(run, tmp_path):
    def write_records(script):
        script.record_start()
        script.record_round()
        random_state = script.random.getstate()
        script.record_round()
        script.random.setstate(random_state)
        script.trace.record_event("TypeDecision", "S703", CENTRAL_NODE_NAME, ["s1"], type="individualized")
        script.record_resume(1)
        script.record_round()
        script.record_round()

    replayed_counters = compute_counters(append_trace(tmp_path / "replayed", ["s1", "s2", "s3", "s4"], write_records))
    assert snapshot_counters(replayed_counters) == snapshot_counters(compute_counters(run))


def test_the_straggler_is_the_last_to_finish(run):
    round_timeline = build_round_timeline(TraceIndex(run), 2)
    assert (round_timeline.straggler, round_timeline.length_s) == ("s3", pytest.approx(1.0))
    assert [bar.end_s for bar in round_timeline.bars] == pytest.approx([0.6, 0.6, 1.0, 0.6])


def test_long_curve_is_downsampled_and_retains_last_round():
    stages = subsample_stages(range(1, 1001))
    assert (len(stages), stages[-1]) == (MAX_POINTS, 1000)


def test_metric_is_forward_filled_and_counted_only_during_membership(tmp_path):
    def write_records(script):
        metrics_by_round = [{"a": 8, "b": 4}, {"b": 2}, {"b": 1}, {"b": math.inf}, {"a": 3, "b": 1}]
        for script.trace.round, values in enumerate(metrics_by_round, 1):
            members = ["b"] if script.trace.round == 3 else ["a", "b"]
            script.trace.record_event("Selection", "", CENTRAL_NODE_NAME, list(values), subnodes=members)
            for name, value in values.items():
                model_type = pb.MODEL_TYPE_INDIVIDUALIZED if value == 3 else pb.MODEL_TYPE_GLOBAL
                script.record_downlink(pb.TrainingInstruction(type=model_type), "S24", [name])
                script.record_uplink(pb.Measurement(metrics={"rmse": value}), "", name)

    counters = compute_counters(append_trace(tmp_path, [], write_records))
    expected_points = [(1, 8, "global"), (3, None, ""), (4, 8, "global"), (5, 3, "individualized")]
    assert build_subnode_curve(counters.histories["a"], "rmse", range(1, 6)) == expected_points
    means = [row[1] for row in aggregate_member_metric(counters, "rmse", range(1, 6))]
    assert means == pytest.approx([6, 5, 1, math.nan, 2], nan_ok=True)


@pytest.mark.parametrize(
    ("transmissions", "multicast_enabled", "expected_prefix"),
    [
        ([("multicast", 4)], True, "Sending once saved 75% of the downlink."),
        ([("multicast", 4), ("repair", 1)], True, "Sending once saved 50% of the downlink, net of repairs."),
        ([("multicast", 1), ("repair", 1)], True, "Multicast cost 100% more than unicast: 52.0 kB had to be sent"),
        ([("multicast", 1)], True, "Multicast saved nothing: nearly every model had a single receiver"),
        ([("unicast", 1)], True, "Multicast saved nothing: Redis was missing"),
        ([("unicast", 1)], False, "Multicast saved nothing: downlink.multicast is off."),
        ([("own", 1)], True, "Multicast saved nothing: each subnode was sent only personalized models."),
    ],
)
def test_multicast_saving_subtracts_repairs_and_explains_zero_saving(
    tmp_path, transmissions, multicast_enabled, expected_prefix
):
    def write_records(script):
        for delivery_kind, receiver_count in transmissions:
            model = pb.FederatedModelDelivery(
                type=pb.MODEL_TYPE_INDIVIDUALIZED if delivery_kind == "own" else pb.MODEL_TYPE_GLOBAL
            )
            mode, extra_fields = (
                "multicast" if delivery_kind == "multicast" else "unicast",
                {"repair": True} if delivery_kind == "repair" else {},
            )
            script.trace.record_message(
                model, MODEL_BYTES, "S24", CENTRAL_NODE_NAME, list("abcd"[:receiver_count]), mode, **extra_fields
            )

    assert (
        compute_counters(append_trace(tmp_path, [], write_records))
        .traffic.describe_multicast_saving(multicast_enabled)
        .startswith(expected_prefix)
    )


def test_rounds_csv_is_read_up_to_last_complete_line(run):
    run.rounds.write_text("round,mean\n1,\n2,0.5\n3,0.")
    assert read_round_rows(run) == [{"round": 1, "mean": None}, {"round": 2, "mean": 0.5}]
    run.rounds.write_text("round,mean\n1,many\n")
    with pytest.raises(CellfedError, match=r"rounds\.csv is damaged"):
        read_round_rows(run)
