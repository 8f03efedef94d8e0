"""Each rule, result form and trigger as a readable transcript. `pytest --update-transcripts` rewrites them.

Subnodes a, b and c learn y = x, and z learns y = -x. The global model's loss is about 0.25 for the first three
and 2.25 for z, on either side of the threshold of 1.
"""

from functools import partial

import pytest

from tests.central_node.signalling.transcript import SLOPES, assert_transcript_matches
from tests.cluster import LINEAR, Cluster, make_linear_data

TEST_IN_ROUND_2 = {"tests.rounds": [2]}
INITIALLY_INDIVIDUALIZED = {
    "personalization.first_type": "individualized",
    "personalization.own_share": 1.0,
    **TEST_IN_ROUND_2,
}


def build_move_settings(round):
    return {"events": [{"round": round, "subnode": "a", "action": "move", "surroundings": "z"}]}


def build_attach_settings(subnode):
    return {"events": [{"round": 3, "subnode": subnode, "action": "attach"}], "attach.threshold": 1.5, "rounds": 4}


def build_rule_settings(name):
    return {"tests.rule": name}


# name: purpose, settings, the subnode whose messages are shown, and the first round shown
CASES = {
    "start": (
        "Two founders are configured, get the initial model by multicast, and play one round through the relay.",
        {"rounds": 1},
        None,
        0,
    ),
    "direct-topology": (
        "With no relay, no message goes to the management node.",
        {"rounds": 1, "federation.topology": "direct"},
        None,
        1,
    ),
    "attach-as-global": (
        "A newcomer that the global model serves well is admitted as global, and trains in the same round.",
        build_attach_settings("c") | {"data.validation_share": 0.3},
        "c",
        3,
    ),
    "attach-as-individualized": (
        "A newcomer that the global model serves badly catches up first, and then gets a model of its own.",
        build_attach_settings("z"),
        "z",
        3,
    ),
    "attach-from-the-initial-model": (
        "The initial model is sent again for a catch-up that starts from it.",
        build_attach_settings("z") | {"attach.start_from": "initial"},
        "z",
        3,
    ),
    "leave": (
        "A scripted leave ends the subnode's session with a Completion.",
        {"events": [{"round": 2, "subnode": "z", "action": "leave"}]},
        "z",
        2,
    ),
    "rule-compare": (
        "Trial models beat the global one, so the subnode becomes individualized.",
        TEST_IN_ROUND_2,
        "z",
        2,
    ),
    "rule-threshold-switches-to-individualized": (
        "A global subnode above the threshold switches.",
        TEST_IN_ROUND_2 | build_rule_settings("threshold"),
        "z",
        2,
    ),
    "rule-threshold-keeps": (
        "A global subnode within the threshold stays global.",
        TEST_IN_ROUND_2 | build_rule_settings("threshold"),
        "a",
        2,
    ),
    "rule-threshold-switches-to-global": (
        "An individualized subnode above the threshold switches back.",
        INITIALLY_INDIVIDUALIZED | build_rule_settings("threshold") | {"tests.threshold": 0.0},
        "z",
        2,
    ),
    "rule-compare-then-threshold-keeps": (
        "The own model wins and the global loss is above the threshold, so the type stays.",
        INITIALLY_INDIVIDUALIZED | build_rule_settings("compare_then_threshold"),
        "z",
        2,
    ),
    "rule-compare-then-threshold-prefers-global": (
        "The own model wins, but the global one is good enough, and costs less airtime.",
        INITIALLY_INDIVIDUALIZED | build_rule_settings("compare_then_threshold"),
        "a",
        2,
    ),
    "rule-threshold-then-compare-keeps": (
        "The own model is within the threshold, so the global one is sent too, and loses.",
        INITIALLY_INDIVIDUALIZED | build_rule_settings("threshold_then_compare"),
        "z",
        2,
    ),
    "rule-threshold-then-compare-skips-the-global-model": (
        "The own model is above the threshold, so the global one is not tested.",
        INITIALLY_INDIVIDUALIZED | build_rule_settings("threshold_then_compare") | {"tests.threshold": 0.0},
        "z",
        2,
    ),
    "rule-global-only": (
        "Only the global model is tested, and it is good enough.",
        INITIALLY_INDIVIDUALIZED | build_rule_settings("global_only"),
        "a",
        2,
    ),
    "rule-own-only": (
        "Only the own model is tested, and it is good enough.",
        INITIALLY_INDIVIDUALIZED | build_rule_settings("own_only"),
        "a",
        2,
    ),
    "result-flag": (
        "A result says only which losses are above the threshold.",
        TEST_IN_ROUND_2 | {"tests.result": "flag"},
        "z",
        2,
    ),
    "result-winner": (
        "A result says only which model won, and by how much.",
        TEST_IN_ROUND_2 | {"tests.result": "winner"},
        "z",
        2,
    ),
    "result-silent-when-all-is-well": (
        "The upload carries no result, and the type stays.",
        TEST_IN_ROUND_2 | build_rule_settings("threshold") | {"tests.result": "silent"},
        "a",
        2,
    ),
    "result-silent-speaks-up": (
        "The upload carries a result, since the loss is above the threshold.",
        TEST_IN_ROUND_2 | build_rule_settings("threshold") | {"tests.result": "silent"},
        "z",
        2,
    ),
    "trigger-periodic": (
        "A test follows every second round, and the last.",
        {"tests.every": 2} | build_rule_settings("threshold"),
        "a",
        2,
    ),
    "trigger-configured": (
        "The period is signalled once, and each result is piggybacked on an upload.",
        {"tests.every": 1, "tests.configured": True} | build_rule_settings("threshold"),
        "z",
        2,
    ),
    "trigger-anomaly": (
        "A subnode that has moved reports it, and is tested in the next round.",
        {"tests.anomaly_factor": 3, "rounds": 4} | build_rule_settings("threshold") | build_move_settings(3),
        "a",
        3,
    ),
    "trigger-management": (
        "The management node asks for a test of a subnode whose update stands out.",
        {"tests.on_management_request": True} | build_rule_settings("threshold"),
        "z",
        2,
    ),
    "cap-on-switches": (
        "Only one subnode may switch, and z's loss is the larger, so a must wait.",
        TEST_IN_ROUND_2 | {"tests.max_switches": 1, "rounds": 2},
        "a",
        2,
    ),
    "split-model": (
        "The global layers are multicast to everyone, and only the individualized ones are unicast.",
        TEST_IN_ROUND_2 | {"model.structure": "mlp", "model.hidden": [8], "model.individualized_layers": ["last"]},
        "z",
        2,
    ),
    "differences": (
        "Models travel as differences from the version that the other side holds.",
        {"uplink.form": "difference", "downlink.form": "difference"},
        "a",
        2,
    ),
    "initial-model-by-name": (
        "A well-known structure is sent as its name and weights.",
        {"model.structure": "mlp", "model.signalling": "name", "rounds": 1},
        "a",
        0,
    ),
    "initial-model-by-seed": (
        "A well-known structure is sent as its name and a seed, with no weights.",
        {"model.structure": "mlp", "model.signalling": "seed", "rounds": 1},
        "a",
        0,
    ),
    "resources-by-the-management-node": (
        "The central node asks the management node for each subnode's resources.",
        {"federation.resources_by": "management", "rounds": 1},
        None,
        0,
    ),
    "broadcast-repaired": (
        "A subnode that misses a multicast asks for it, and gets it by unicast.",
        {"radio.broadcast_loss": 1.0, "rounds": 2},
        "a",
        2,
    ),
    "scaffold": (
        "A method's further bundles travel beside the model: the shared one by multicast.",
        {"federation.method": "scaffold", "rounds": 2},
        "a",
        2,
    ),
    "ifca": (
        "Each cluster's model is a multicast, and an upload's name says which one it trained.",
        {"federation.method": "ifca", "methods.ifca.clusters": 2},
        "z",
        3,
    ),
    "groups-by-cell": (
        "Each cell has a group number, and a multicast, of its own.",
        {"radio.cells": 2, "federation.groups": "cell", "rounds": 1},
        None,
        0,
    ),
    "groups-by-capability": (
        "Fast and slow subnodes get different group numbers.",
        {"radio.cells": 1, "federation.groups": "capability", "rounds": 1},
        None,
        0,
    ),
}


@pytest.fixture
def check_transcript(request):
    return partial(assert_transcript_matches, request)


@pytest.mark.parametrize("name", CASES)
def test_transcript(name, tmp_path, check_transcript):
    _, settings, subnode, _ = CASES[name]
    slopes = SLOPES if subnode else {"a": 1, "z": -1}
    check_transcript(name, Cluster(tmp_path, LINEAR, settings, make_linear_data(slopes)).run(), *CASES[name])


def test_operator_request_triggers_a_test(tmp_path, check_transcript):
    async def request_operator_test(cluster):
        await cluster.wait_for_round(2)
        assert cluster.central.request_tests(["z"]) == ["z"]

    result = Cluster(tmp_path, LINEAR, build_rule_settings("threshold"), make_linear_data(SLOPES)).run(
        request_operator_test
    )
    check_transcript(
        "trigger-operator",
        result,
        "The operator asks for a test of z during round 2.",
        build_rule_settings("threshold"),
        "z",
        3,
    )
