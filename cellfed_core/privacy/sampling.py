"""When the accountant credits Poisson sampling, and the downlink settings that `privacy.epsilon` requires."""

from cellfed_core.aggregation.compressors import compressors
from cellfed_core.config import Scenario
from cellfed_core.config.schema.federation import Downlink
from cellfed_core.methods.registry import build_method


def get_non_poisson_reason(scenario: Scenario) -> str:
    """Return why sampling in `scenario` is not Poisson, or "" if it is.

    Privacy amplification requires an independent Bernoulli draw per subnode, which no other subnode can observe.
    """
    selection, radio = scenario.selection, scenario.radio
    causes = (
        (selection.policy != "random", f"the policy {selection.policy!r} does not sample at random"),
        (not build_method(scenario).scheduled, "the method trains every subnode"),
        (scenario.privacy.secure_aggregation, "secure aggregation reveals sampled neighbours to each subnode"),
        (scenario.federation.timing == "buffered", "a buffered round's terms depend on earlier samples"),
        (scenario.uplink.access == "analog", "the noise of an analog sum reveals its weakest sampled link"),
        (scenario.federation.quorum > 1, "federation.quorum enlarges a small sample"),
        (selection.max_wait_rounds, "selection.max_wait_rounds makes sampling non-Poisson"),
        (
            radio and radio.packet_errors,
            "with radio.packet_errors, one subnode's selection affects others' packet loss",
        ),
    )
    return next((cause for applies, cause in causes if applies), "")


def compute_sampling_rate(scenario: Scenario) -> float:
    """Return the sampling probability that the accountant uses for `scenario`.

    The expected sample size does not exceed the number of resource blocks.
    """
    if get_non_poisson_reason(scenario):
        return 1.0
    resource_block_count = (
        (scenario.radio and scenario.radio.resource_blocks) or 0
    ) * scenario.federation.central_nodes
    initial_subnode_count = scenario.federation.subnodes or 1
    return min(
        scenario.selection.fraction or (1.0 if resource_block_count else 0.5),
        (resource_block_count or initial_subnode_count) / initial_subnode_count,
    )


def is_sample_secret(scenario: Scenario) -> bool:
    """Return True if the reported epsilon assumes that no subnode learns another subnode's draws."""
    return bool(scenario.privacy.epsilon) and compute_sampling_rate(scenario) < 1


def get_effective_downlink(scenario: Scenario) -> Downlink:
    """Restrict `scenario.downlink` to unicasts under `privacy.epsilon`, and to stateless ones if the sample is secret.

    A multicast reveals that a member of the group needed that model then: it was sampled, or tested because of its
    losses or type. The base version of a difference, and the compression error that it carries over, reveal the last
    round in which any subnode was sampled.
    """
    if not scenario.privacy.epsilon:
        return scenario.downlink
    if not is_sample_secret(scenario):
        return scenario.downlink.model_copy(update={"multicast": False})
    compression = scenario.downlink.compression
    needs_base = compression != "none" and compressors[compression].needs_difference
    return Downlink(
        multicast=False,
        compression="none" if needs_base else compression,
        bits=scenario.downlink.bits,
        keep=scenario.downlink.keep,
    )
