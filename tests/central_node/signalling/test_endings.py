"""Unrecoverable conditions end with a one-line error instead of retrying indefinitely."""

import logging

import pytest

import cellfed
from cellfed.runtime.preflight.unused_settings import find_unused_settings
from cellfed.scenarios import load_scenario
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from tests.cluster import Cluster, InterceptedLink

ECHO = {"rounds": 50, "federation.subnodes": 2, "model.megabytes": 0.001}


def get_newcomer_error(path, wrap_link):
    errors = []

    async def attach_newcomer(cluster):
        await cluster.wait_for_round(2)
        with pytest.raises(cellfed.CellfedError) as error:
            await cluster.start_subnode("ue-003", wrap_link)
        errors.append(str(error.value))

    assert Cluster(path, "echo", ECHO).run(attach_newcomer).summary["rounds"] == 50
    return errors[0]


def test_protocol_mismatch_gives_one_error_line_on_both_sides(tmp_path, caplog):
    def set_future_version(message):
        request = pb.JoinRequest()
        request.CopyFrom(message.body)
        request.protocol_version = 7
        return [FramedMessage.from_body(request)]

    cause = "the subnode uses protocol version 7 and the central node version 3"
    assert cause in get_newcomer_error(tmp_path, lambda link: InterceptedLink(link, set_future_version))
    assert [cause in line for line in caplog.messages] == [True]


def override_protocol_version(link, version):
    def rewrite_join_request(message):
        if not isinstance(message.body, pb.JoinRequest):
            return [message]
        request = pb.JoinRequest(protocol_version=version)
        message.body.ClearField("protocol_version")
        request.MergeFrom(message.body)
        return [FramedMessage.from_body(request)]

    return InterceptedLink(link, rewrite_join_request)


@pytest.mark.parametrize(("version", "cause"), [(2, "uses protocol version 2"), (0, "states no protocol version")])
def test_a_subnode_with_an_older_protocol_version_is_rejected(tmp_path, version, cause):
    assert cause in get_newcomer_error(tmp_path, lambda link: override_protocol_version(link, version))


def test_subnode_reports_an_unexpected_message_and_exits(tmp_path, caplog):
    def wrap_link(link):
        deliver = link.enqueue_message
        link.enqueue_message = lambda message: deliver(FramedMessage.from_body(pb.ResourcePlan()))
        return link

    assert "cannot process the central node's message: an unexpected ResourcePlan" in get_newcomer_error(
        tmp_path, wrap_link
    )
    assert "ue-003 was rejected: cannot process" in caplog.text


def test_events_that_violate_the_quorum_are_rejected():
    events = [
        {"round": 2, "subnode": "ue-001", "action": "leave"},
        {"round": 3, "subnode": "ue-003", "action": "attach"},
    ]
    with pytest.raises(cellfed.CellfedError, match=r"leave 1 subnodes in round 2, and federation\.quorum is 2"):
        cellfed.simulate("echo", set=ECHO | {"federation.quorum": 2, "events": events})


def test_deadlocked_simulation_reports_the_missing_quorum():
    settings = {"federation.quorum": 2, "limits.rows": 150, "rounds": 2}
    data = {name: ([[0.0]] * row_count, [[1.0]] * row_count) for name, row_count in (("small", 20), ("large", 900))}
    with pytest.raises(cellfed.CellfedError, match=r"cannot continue: it waits for 1 more .*quorum"):
        cellfed.simulate(data=data, set=settings)


@pytest.mark.parametrize(
    ("changes", "expected_unused"),
    [
        ({"selection.fraction": 0.2}, ["selection.fraction"]),
        ({"selection.fraction": 0.2, "selection.policy": "random"}, []),
        ({"federation.method": "local"}, []),  # The scenario's policy is not a user override.
        ({"federation.method": "local", "uplink.compression": "int8"}, ["uplink.compression"]),
        (
            {"federation.method": "fedavg", "tests.every": 2, "personalization.mu": 1},
            ["personalization.mu", "tests.every"],
        ),
        ({"federation.ditto_mu": 1, "methods.ifca.clusters": 2}, ["federation.ditto_mu", "methods.ifca.clusters"]),
        ({"federation.ditto_mu": 1, "federation.method": "ditto"}, []),
        ({"uplink.keep": 0.5, "model.trees": 3}, ["model.trees", "uplink.keep"]),
    ],
    ids=str,
)
def test_unused_settings_are_detected(changes, expected_unused):
    assert sorted(find_unused_settings(load_scenario("positioning", changes), "positioning")) == expected_unused


def test_unused_settings_are_logged_before_training(caplog):
    with caplog.at_level(logging.WARNING):
        cellfed.simulate("echo", set={"rounds": 1, "selection.fraction": 0.25})
    assert caplog.messages == ["selection.fraction has no effect under the policy 'all'."]
