"""Methods that keep state on the subnode end with the undisturbed models, or with an error that names the cause."""

import asyncio
import random
import shutil
from functools import cache, partial

import pytest

import cellfed
from cellfed.inference.departed_evaluation import score_departed_subnodes
from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from tests.cluster import Cluster, InterceptedLink, read_model_bytes

ROUND_COUNT = 4
SMALL_SETTINGS = {"federation.subnodes": 3, "model.hidden": [4], "training.iterations": 2, "data.generated.rows": 30}
METHODS = ["local", "ditto", "fedper", "scaffold"]
DEFAULT_SEED_COUNT, TOTAL_SEED_COUNT = 8, 400


def make_settings(method, rounds=ROUND_COUNT):
    return SMALL_SETTINGS | {"rounds": rounds, "federation.method": method, "training.schedule": "constant"}


@cache
def run_undisturbed(method):
    result = cellfed.simulate("positioning", set=make_settings(method))
    return read_model_bytes(result.directory.path), sum(record["source"] == "ue-002" for record in result.trace())


def start_crashing_subnode(cluster, subnode, is_fatal, restart_delay_s=3):
    """Start `subnode`, crash it when it sends a message that satisfies `is_fatal`, and restart it after
    `restart_delay_s`.
    """

    def intercept_message(message):
        if not is_fatal(message):
            return [message]
        cluster.tasks[subnode].cancel()
        asyncio.get_running_loop().call_later(
            restart_delay_s, start_crashing_subnode, cluster, subnode, is_fatal, restart_delay_s
        )
        return []

    cluster.start_subnode(subnode, lambda link: InterceptedLink(link, intercept_message), keeps_state=True)


@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= DEFAULT_SEED_COUNT)) for seed in range(TOTAL_SEED_COUNT)],
)
def test_killed_hosts_change_no_model_from_the_first_message_to_the_last(tmp_path, seed):
    rng, method = random.Random(seed), METHODS[seed % len(METHODS)]
    models, message_count = run_undisturbed(method)

    async def start_crashing_subnodes(cluster):
        for subnode in cluster.checked.started_ids:
            count, fatal_indices = iter(range(10**6)), rng.sample(range(message_count), 2)
            start_crashing_subnode(
                cluster,
                subnode,
                lambda _, count=count, fatal_indices=fatal_indices: next(count) in fatal_indices,
                rng.uniform(0, 60),
            )

    cluster = Cluster(tmp_path, "positioning", make_settings(method), supervised=True)
    assert any(cluster.run(start_crashing_subnodes, start=[]).trace("Resumed"))
    assert read_model_bytes(cluster.directory.path) == models


@pytest.mark.parametrize("round", [ROUND_COUNT, ROUND_COUNT + 1], ids=["last round", "collection"])
@pytest.mark.parametrize(("restart_delay_s", "returns"), [(3, True), (1000, False)])
def test_run_completion_waits_for_an_external_subnode_until_a_timeout(tmp_path, round, restart_delay_s, returns):
    pending_crashes = [True]

    def is_fatal(message):
        return (
            isinstance(message.body, pb.LocalModelUpload)
            and message.envelope.round == round
            and pending_crashes
            and pending_crashes.pop()
        )

    async def start_subnodes(cluster):
        start_crashing_subnode(cluster, "ue-002", is_fatal, restart_delay_s)

    result = Cluster(tmp_path, "positioning", make_settings("local")).run(start_subnodes, start=["ue-001", "ue-003"])
    assert not pending_crashes
    assert result.directory.get_model_path("ue-002").exists() == returns
    (metric_line,) = (line for line in str(result).splitlines() if "on test rows" in line)
    assert metric_line.endswith("(without 1 of the 3 subnodes, offline at the end)") != returns


def test_a_run_does_not_finish_without_a_subnode_that_it_started(tmp_path):
    async def start_subnodes(cluster):
        start_crashing_subnode(
            cluster, "ue-002", lambda message: message.envelope.round == ROUND_COUNT, restart_delay_s=1000
        )

    with pytest.raises(CellfedError, match="ue-002 did not reconnect"):
        Cluster(tmp_path, "positioning", make_settings("local"), supervised=True).run(
            start_subnodes, start=["ue-001", "ue-003"]
        )


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


@pytest.fixture(scope="module")
def three_round_run(tmp_path_factory):
    """Return the directory of a three-round ditto run with a checkpoint for every round."""
    cluster = Cluster(tmp_path_factory.mktemp("ditto"), "positioning", make_settings("ditto", 3))

    async def start_subnodes(_):
        for subnode in cluster.checked.started_ids:
            cluster.start_subnode(subnode, keeps_state=True)

    return cluster.run(start_subnodes, start=[]).directory.path


@pytest.fixture
def run_directory(three_round_run, tmp_path):
    return shutil.copytree(three_round_run, tmp_path / "run")


def extend_run(run_directory):
    return cellfed.simulate("positioning", set=make_settings("ditto"), out=run_directory, resume=True)


@pytest.mark.parametrize("damage", [flip_bit, lambda path: path.write_bytes(path.read_bytes()[:-9])])
@pytest.mark.parametrize("node", ["central", "manager", "subnodes/*/*"])
def test_corrupt_checkpoint_is_logged_and_its_round_is_replayed(run_directory, node, damage, caplog):
    path = min(run_directory.glob(f"checkpoint/{node}/round.3.*"))
    damage(path)
    assert [record["fields"]["finished_rounds"] for record in extend_run(run_directory).trace("Resumed")][-1] == 2
    assert read_model_bytes(run_directory) == run_undisturbed("ditto")[0]
    assert f"{path} is damaged, and is not used" in caplog.messages


@pytest.mark.parametrize(
    ("files", "expected_error"),
    [
        ("central/*", "every checkpoint in .* is damaged"),
        ("manager/*", "management node has no complete checkpoint of round 3"),
        ("subnodes/*/subnode-ue-002/round*", "the state that ue-002 saved in round 1 is damaged or missing"),
        ("variants/*.weights", "the initial model in .* is damaged"),
    ],
)
def test_unrecoverable_corruption_is_named_in_the_error(run_directory, files, expected_error):
    for path in run_directory.glob(f"checkpoint/{files}"):
        flip_bit(path)
    with pytest.raises(CellfedError, match=expected_error):
        extend_run(run_directory)


def test_without_the_central_nodes_checkpoints_a_run_starts_again(run_directory):
    shutil.rmtree(run_directory / "checkpoint/central")
    assert read_model_bytes(extend_run(run_directory).directory.path) == run_undisturbed("ditto")[0]


def test_model_over_the_limit_is_rejected_before_it_is_built():
    with pytest.raises(CellfedError, match=r"has .* MB, over limits.model_megabytes = 1024"):
        cellfed.simulate("positioning", set=SMALL_SETTINGS | {"model.hidden": [10**6, 10**6]})


def test_round_with_a_permanent_departure_is_replayed_without_that_subnode(tmp_path):
    scripted_settings = make_settings("ditto") | {"events": [{"round": 3, "subnode": "ue-003", "action": "leave"}]}
    pending_crashes = [True]

    async def start_subnodes(cluster):
        start_crashing_subnode(
            cluster, "ue-002", lambda message: message.envelope.round == 3 and pending_crashes and pending_crashes.pop()
        )

    cluster = Cluster(tmp_path, "positioning", scripted_settings, supervised=True)
    cluster.start_subnode = partial(cluster.start_subnode, keeps_state=True)
    assert any(cluster.run(start_subnodes, start=["ue-001", "ue-003"]).trace("Resumed"))
    score_departed_subnodes(
        cluster.directory, cluster.checked.source, cluster.checked.started_ids
    )  # as the launcher does
    assert read_model_bytes(cluster.directory.path) == read_model_bytes(
        cellfed.simulate("positioning", set=scripted_settings).directory.path
    )
