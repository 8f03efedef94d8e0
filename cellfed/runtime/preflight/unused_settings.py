"""Finds the settings that the user changed but that have no effect on the run."""

import logging
from collections.abc import Iterator, Mapping

from ai_mgmt_node.aggregation.aggregators import reads_trim_fraction
from cellfed.runtime.resume.resumption import diff_settings
from cellfed.scenarios import BUILT_IN_SCENARIOS, load_scenario
from cellfed_core.aggregation.compressors import compressors
from cellfed_core.config import Scenario
from cellfed_core.config.loading import build_scenario
from cellfed_core.config.schema.learning import BUILT_IN_SCHEDULES
from cellfed_core.config.schema.radio import Radio
from cellfed_core.errors import escape_unprintable
from cellfed_core.methods.method import TestedMethod, overrides_any_hook
from cellfed_core.methods.registry import build_method, methods
from central_node.selection import policies

log = logging.getLogger("cellfed")

POLICIES_BY_SETTING = {
    "fraction": ("random", "best_channel", "proportional_fair", "update_aware"),
    "deadline_s": ("deadline", "joint"),
    "energy_j": ("joint",),
    "age_weighted": ("efficiency", "joint"),
    "solver": ("efficiency",),
}
STRUCTURES_BY_SETTING = {
    "hidden": ("mlp", "periodic", "cnn", "rnn", "transformer", "places", "policy"),
    "channels": ("cnn",),
    "kernel": ("cnn",),
    "depth": ("transformer", "forest"),
    "trees": ("forest",),
    "dropout": ("mlp", "periodic", "cnn"),
    "frequencies": ("periodic",),
    "megabytes": ("echo",),
}
OPTIMIZERS_WITHOUT_WEIGHT_DECAY = ("lbfgs", "rprop", "sparseadam")
OPTIMIZERS_WITHOUT_MOMENTUM = (
    *OPTIMIZERS_WITHOUT_WEIGHT_DECAY,
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "asgd",
    "nadam",
    "radam",
)
MOBILITY_SETTINGS = ("mobility", "mobility_m_per_s")
NR_SETTINGS = ("numerology", "mcs_table", "bler_target", "overhead_elements", "tdd_pattern")
EVENT_A3_SETTINGS = ("a3_offset_db", "hysteresis_db", "time_to_trigger_s")
REPLACED_BY_RATE_TABLE = (
    *(
        *MOBILITY_SETTINGS,
        *EVENT_A3_SETTINGS,
        "environment",
        "radius_m",
        "carrier_hz",
        "bandwidth_hz",
        "downlink_bandwidth_hz",
    ),
    *("central_power_dbm", "subnode_noise_figure_db", "central_noise_figure_db", "line_of_sight", "shadowing"),
    *("fading", "fading_model", "fading_branches", "min_bps_per_hz", "max_bps_per_hz"),
)
REPLACED_BY_DRIVE_TEST = (*MOBILITY_SETTINGS, "environment", "radius_m", "carrier_hz", "line_of_sight", "shadowing")


def warn_of_unused_settings(*unused_by_run: Mapping[str, str]) -> None:
    """Log a warning for each setting that is unused in every run of `unused_by_run`."""
    for key, cause in unused_by_run[0].items():
        if all(key in unused for unused in unused_by_run):
            log.warning("%s has no effect %s.", escape_unprintable(key), escape_unprintable(cause))


def find_unused_settings(scenario: Scenario, name: str = "") -> dict[str, str]:
    """Return the reason for each changed but unused setting. Values from the built-in scenario `name` are exempt."""
    cell_settings = {"federation": {"central_nodes": scenario.federation.central_nodes}}
    defaults = build_scenario({"data": {}} | cell_settings | ({"radio": {}} if scenario.radio else {}))
    changed_keys = list(diff_settings(defaults, scenario))
    if name in BUILT_IN_SCENARIOS:
        user_changes = diff_settings(load_scenario(name), scenario)
        changed_keys = [key for key in changed_keys if key in user_changes]
    changed_keys += [f"methods.{method}.{key}" for method, table in scenario.methods.items() for key in table]
    causes = [
        *_find_unused_by_method(scenario),
        *_find_unused_by_policy(scenario),
        *_find_unused_by_radio(scenario),
        *_find_unused_by_other_settings(scenario),
    ]
    return {
        key: cause for key in changed_keys for table, cause in reversed(causes) if f"{key}.".startswith(f"{table}.")
    }


def _find_unused_by_method(scenario: Scenario) -> Iterator[tuple[str, str]]:
    name, method = scenario.federation.method, build_method(scenario)
    keys = [f"methods.{other_method}" for other_method in scenario.methods if other_method != name]
    if not isinstance(method, TestedMethod):
        keys += ["tests", "attach.threshold", "attach.threshold_factor"]
        keys += ["personalization.first_type", "personalization.own_shares"]
    if not overrides_any_hook(method, "catch_up"):
        keys += ["attach.catch_up_cap", "attach.start_from"]
    if not method.scheduled:
        keys += ["selection", "radio.resource_blocks"]
    if method.model_type == "local":
        keys += ["uplink", "downlink", "federation.server_momentum", "federation.decay", "federation.aggregator"]
    keys += [f"methods.{name}.{key}" for key in scenario.methods.get(name, {}) if key not in vars(method)]
    if methods.is_built_in(name):  # a custom method may read any setting
        optional = [f"personalization.{key}" for key in type(scenario.personalization).model_fields]
        optional += ["federation.fedprox_mu", "federation.ditto_mu"]
        keys += [key for key in optional if not {key, key.partition(".")[0]} & set(method.reads)]
    return ((key, f"under the method {name!r}") for key in keys)


def _find_unused_by_policy(scenario: Scenario) -> Iterator[tuple[str, str]]:
    selection = scenario.selection
    if not policies.is_built_in(selection.policy):
        return
    keys = [key for key, readers in POLICIES_BY_SETTING.items() if selection.policy not in readers]
    ignores_age = selection.policy not in ("paoi", "efficiency", "joint", "deadline")
    if ignores_age and not selection.max_wait_rounds and scenario.federation.quorum == 1:
        keys.append("weights")
    yield from ((f"selection.{key}", f"under the policy {selection.policy!r}") for key in keys)
    if (selection.policy, selection.solver) != ("efficiency", "genetic"):
        cause = "without the genetic solver of `efficiency`"
        yield from ((f"selection.{key}", cause) for key in ("population", "generations", "min_growth"))


def _find_unused_by_radio(scenario: Scenario) -> Iterator[tuple[str, str]]:
    radio, uplink, scheme = scenario.radio or Radio(), scenario.uplink, scenario.uplink.analog_scheme
    is_analog, analog = uplink.access == "analog", 'uplink.access = "analog"'
    is_buffered, buffered = scenario.federation.timing == "buffered", 'federation.timing = "buffered"'
    is_nr, nr = radio.link_model == "nr", 'radio.link_model = "nr"'
    conditions = (
        (radio.rate_table, "radio", REPLACED_BY_RATE_TABLE, "with radio.rate_table"),
        (radio.drive_test, "radio", REPLACED_BY_DRIVE_TEST, "with radio.drive_test"),
        (radio.position_table, "radio", MOBILITY_SETTINGS, "with radio.position_table"),
        (not radio.mobility_m_per_s, "radio", ["mobility"], "without radio.mobility_m_per_s"),
        (radio.cells == 1, "radio", EVENT_A3_SETTINGS, "in one cell"),
        (not radio.drive_test, "radio", ["reference_power_dbm"], "without radio.drive_test"),
        (not radio.power_control, "radio", ["p0_dbm", "path_loss_compensation"], "without radio.power_control"),
        (
            not (is_nr or radio.packet_errors),
            "radio",
            ["waterfall_db", "retransmissions"],
            "without radio.packet_errors",
        ),
        (is_nr, "radio", ["waterfall_db", "min_bps_per_hz", "max_bps_per_hz"], f"under {nr}"),
        (not is_nr, "radio", NR_SETTINGS, f"without {nr}"),
        (radio.gain_map, "radio", ["environment", "line_of_sight", "shadowing"], "with radio.gain_map"),
        (radio.sectors == 1, "radio", ["antenna_elements", "downtilt_deg"], "without radio.sectors"),
        (not radio.indoor_fraction, "radio", ["high_loss_fraction"], "without radio.indoor_fraction"),
        (not radio.has_selective_blocks, "radio", ["block_interference_db"], "where resource blocks are alike"),
        (is_analog, "radio", ["resource_blocks"], f"under {analog}"),
        (is_analog, "uplink", ["form", "individualized_form"], f"under {analog}"),
        (not is_analog, "uplink", ["cutoff", "estimate_error", "repetitions", "min_snr_db"], f"without {analog}"),
        (not is_analog, "uplink", ["analog_scheme", "antennas"], f"without {analog}"),
        (is_analog and scheme in ("min_mse", "beamforming"), "uplink", ["cutoff"], f"under {scheme!r}"),
        (is_analog and scheme in ("min_mse", "truncated_inversion"), "uplink", ["antennas"], f"under {scheme!r}"),
        (not radio.fading, "uplink", ["cutoff"], "without radio.fading"),
        (not radio.fading, "radio", ["fading_branches", "fading_model"], "without radio.fading"),
        (
            radio.fading_model in ("rayleigh", "jakes"),
            "radio",
            ["rician_k_db"],
            'without radio.fading_model = "rician"',
        ),
        (
            radio.fading_model in ("rayleigh", "rician"),
            "radio",
            ["estimate_age_s"],
            "where fading is resampled per round",
        ),
        (radio.samples_per_s, "radio", ["flops_per_s"], "with radio.samples_per_s"),
        (not is_buffered, "federation", ["buffer", "max_staleness"], f"without {buffered}"),
    )
    yield from ((f"{table}.{key}", cause) for applies, table, keys, cause in conditions if applies for key in keys)


def _find_unused_by_other_settings(scenario: Scenario) -> Iterator[tuple[str, str]]:
    model, training = scenario.model, scenario.training
    is_built_in = (
        any(model.structure in readers for readers in STRUCTURES_BY_SETTING.values()) or model.structure == "svm"
    )
    for key, readers in STRUCTURES_BY_SETTING.items():
        if is_built_in and model.structure not in readers:
            yield f"model.{key}", f"on the structure {model.structure!r}"
    for name, direction in (("uplink", scenario.uplink), ("downlink", scenario.downlink)):
        compressions = {direction.compression, scenario.tests.trial_compression if name == "downlink" else "none"}
        if all(map(compressors.is_built_in, compressions)):
            if "topk" not in compressions:
                yield f"{name}.keep", f'without {name}.compression = "topk"'
            is_adaptive_int8 = scenario.federation.method == "adaptive" and direction.compression == "int8"
            if not (compressions & {"qsgd", "huffman"} or is_adaptive_int8):
                yield f"{name}.bits", f'without {name}.compression = "qsgd" or "huffman"'
        if not model.individualized_layers:
            yield f"{name}.individualized_form", "without model.individualized_layers"
    privacy, optimizer = scenario.privacy, training.optimizer.lower()
    aggregator = scenario.federation.aggregator
    optimizer_name = training.optimizer[:1].upper() + training.optimizer[1:]
    conditions = (
        (scenario.attack.kind == "none", "attack", "without attack.kind"),
        (not reads_trim_fraction(aggregator), "federation.trim_fraction", f"on the aggregator {aggregator!r}"),
        (not privacy.epsilon, "privacy.delta", "without privacy.epsilon"),
        (not privacy.active_setting, "privacy.classes", "without privacy.epsilon or privacy.secure_aggregation"),
        (privacy.active_setting, "uplink.form", f"under {privacy.active_setting}"),
        (privacy.active_setting, "uplink.individualized_form", f"under {privacy.active_setting}"),
        (privacy.epsilon, "tests.threshold_factor", "under privacy.epsilon"),
        (privacy.epsilon, "attach.threshold_factor", "under privacy.epsilon"),
        (scenario.federation.central_nodes == 1, "backhaul", "with one central node"),
        (scenario.federation.central_nodes == 1, "federation.cell_capacity", "with one central node"),
        (not scenario.radio, "backhaul.rate_bps", "without a [radio]"),
        (not scenario.radio, "backhaul.delay_s", "without a [radio]"),
        (training.epochs, "training.iterations", "with training.epochs"),
        (optimizer in OPTIMIZERS_WITHOUT_MOMENTUM, "training.momentum", f"on {optimizer_name}"),
        (optimizer in OPTIMIZERS_WITHOUT_WEIGHT_DECAY, "training.weight_decay", f"on {optimizer_name}"),
        (training.schedule in BUILT_IN_SCHEDULES, "training.schedule_options", f"on the {training.schedule} schedule"),
        (training.schedule in BUILT_IN_SCHEDULES, "training.schedule_every", f"on the {training.schedule} schedule"),
        (scenario.tests.threshold is not None, "tests.threshold_factor", "with tests.threshold"),
        (scenario.attach.threshold is not None, "attach.threshold_factor", "with attach.threshold"),
        (not scenario.stopping.movement, "stopping.versions", "without stopping.movement"),
        (scenario.federation.groups != "capability", "federation.capability_bounds", "without groups by capability"),
        (scenario.data.source == "table", "data.generated", "on custom data"),
        (scenario.data.test_path, "data.test_share", "with data.test_path"),
        (not scenario.data.is_ordered, "data.max_gap", "without data.order_by or data.window"),
        (not scenario.data.beam_powers, "data.beam_unit", "without data.beam_powers"),
    )
    yield from ((key, cause) for applies, key, cause in conditions if applies)
