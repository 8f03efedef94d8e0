"""The parts that a scenario enables, what each requires and withholds, and the check that they are compatible."""

from cellfed_core.aggregation.compressors import compressors
from cellfed_core.aggregation.requirements import SUMS_UPLOADS, Capability, Declaration, find_conflicts
from cellfed_core.aggregation.transforms import create_transforms
from cellfed_core.attacks.kinds import OMNISCIENT_ATTACKS
from cellfed_core.config import Scenario
from cellfed_core.errors import CellfedError
from cellfed_core.methods.method import TestedMethod, declare_method
from cellfed_core.methods.registry import build_method
from cellfed_core.radio.analog import create_scheme
from central_node.selection import RADIO_POLICIES

ANALOG_SUM = Declaration(
    requires={
        Capability.FIXED_COHORT: "to transmit them simultaneously",
        Capability.SUMMABLE_ENCODING: "to superpose the uploads",
        Capability.RADIO: "to superpose the uploads",
        Capability.CHANNEL_GAINS: "to invert the channel",
    },
    withholds=SUMS_UPLOADS | {Capability.DIGITAL_UPLINK: "superposes all uploads on one block"},
)
BUFFERED_ROUNDS = Declaration(withholds={Capability.FIXED_COHORT: "aggregates whichever uploads arrive first"})
CELL_ROUNDS = Declaration(
    requires={Capability.CELL_SUMS: "to continue from them"},
    withholds={
        Capability.INDIVIDUAL_UPDATES: "provides only their sum",
        Capability.MIXED_LAYOUTS: "averages whole models",
        Capability.SERVER_STATE: "runs it in a cell, which holds only the model",
    },
)


def check_requirements(scenario: Scenario) -> None:
    """Raise CellfedError, naming both settings, if one part of `scenario` withholds what another requires."""
    if conflict := next(find_conflicts(list_parts(scenario)), None):
        raise CellfedError(conflict)


def list_parts(scenario: Scenario) -> dict[str, Declaration]:
    """Return the declaration of each part that `scenario` enables, keyed by its setting."""
    federation, uplink, radio, tests = scenario.federation, scenario.uplink, scenario.radio, scenario.tests
    method, stopping, policy = build_method(scenario), scenario.stopping, scenario.selection.policy
    is_tested = isinstance(method, TestedMethod)
    parts: dict[str, object] = {
        f"the method {federation.method!r}": declare_method(method),
        f"the aggregator {federation.aggregator!r}": federation.aggregator != "mean"
        and Capability.INDIVIDUAL_UPDATES.require("to compare them"),
        f"the attack {scenario.attack.kind!r}": scenario.attack.kind in OMNISCIENT_ATTACKS
        and Capability.INDIVIDUAL_UPDATES.require("to read the honest ones"),
        f'uplink.compression = "{uplink.compression}"': uplink.compression != "none"
        and compressors[uplink.compression].kind != "quantizer"
        and Capability.SUMMABLE_ENCODING.withhold("has none"),
        **{part.get_enabling_setting(): part.declaration for part in create_transforms(scenario) if part.declaration},
        'uplink.access = "analog"': uplink.access == "analog" and ANALOG_SUM,
        f"the analog scheme {uplink.analog_scheme!r}": uplink.access == "analog"
        and radio
        and not create_scheme(scenario).has_bounded_gain()
        and Capability.BOUNDED_CHANNEL.withhold("has no max_gain, or has an encoder or decoder"),
        "uplink.estimate_error": uplink.access == "analog"
        and uplink.estimate_error > 0
        and Capability.BOUNDED_CHANNEL.withhold("multiplies each value by a Gaussian factor"),
        'federation.timing = "buffered"': federation.timing == "buffered" and BUFFERED_ROUNDS,
        "federation.cell_rounds above 1": federation.cell_rounds > 1 and CELL_ROUNDS,
        "federation.central_nodes above 1": federation.central_nodes > 1
        and Capability.MANAGEMENT_NODE.require("to merge the cells"),
        'federation.topology = "direct"': federation.topology == "direct"
        and Capability.MANAGEMENT_NODE.withhold("runs without one"),
        "backhaul.sums = false": not scenario.backhaul.sums and Capability.CELL_SUMS.withhold("relays every upload"),
        "model.alignment": scenario.model.alignment != "none" and Capability.MIXED_LAYOUTS.require("to align them"),
        "a module for each subnode": scenario.model.architectures is not None
        and Capability.MIXED_LAYOUTS.require("for its architectures"),
        "reinforcement.environments": scenario.reinforcement and Capability.ROWS.withhold("has none"),
        f"selection policy {policy!r}": policy in RADIO_POLICIES and Capability.RADIO.require("for channel state"),
        "tests.on_management_request": tests.on_management_request
        and Capability.INDIVIDUAL_UPDATES.require("to find outliers"),
        "tests.max_switches": is_tested
        and tests.max_switches is not None
        and Capability.DATA_DEPENDENT_CONTROL.require("to rank the switches"),
        f"tests.rule {tests.rule!r} without a tests.threshold": is_tested
        and tests.rule != "compare"
        and tests.threshold is None
        and Capability.DATA_DEPENDENT_CONTROL.require("to compute the median loss"),
        "tests.rule 'compare_then_threshold'": tests.rule == "compare_then_threshold"
        and Capability.TEST_LOSSES.require("to apply the threshold"),
        "tests.result 'winner'": tests.result == "winner" and Capability.TEST_LOSSES.withhold("omits them"),
        "stopping.target": stopping.target is not None
        and Capability.DATA_DEPENDENT_CONTROL.require("to compute the metric"),
        "stopping.emulated_s": stopping.emulated_s is not None
        and Capability.DATA_DEPENDENT_CONTROL.require("to compute the training time"),
        "lifecycle.enabled": scenario.lifecycle.enabled and Capability.ROWS.require("to monitor the models"),
        "the scenario": not radio and Capability.RADIO.withhold("has none"),
        "radio.battery_j": radio
        and radio.battery_j is not None
        and Capability.DATA_DEPENDENT_CONTROL.require("to compute the training energy"),
        "radio.rate_table": radio and bool(radio.rate_table) and Capability.CHANNEL_GAINS.withhold("has only rates"),
        "radio.packet_errors": radio and radio.packet_errors and Capability.DIGITAL_UPLINK.require("to lose packets"),
        "radio.selective_blocks": radio
        and radio.selective_blocks
        and Capability.DIGITAL_UPLINK.require("to assign its block"),
    }
    return {setting: declaration for setting, declaration in parts.items() if isinstance(declaration, Declaration)}
