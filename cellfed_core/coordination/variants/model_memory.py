"""Rejects a run whose subnodes on one machine cannot hold their models in its memory."""

import math

from cellfed_core.common.memory_limit import require_memory
from cellfed_core.config import Scenario
from cellfed_core.protocol import pb


def require_models_fit(scenario: Scenario, model: pb.InitialModel) -> None:
    """Raise if the concurrent trainers of `scenario`, each with the weights and upload of `model`, exceed memory."""
    model_bytes = sum(header.size for header in model.parts if header.part != pb.PART_FROZEN)
    trainer_count = _count_concurrent_trainers(scenario)
    subject = f"{trainer_count:,} subnodes with a model of {model_bytes / 1e6:,.6g} MB each"
    require_memory(trainer_count * model_bytes, subject, "use a smaller model, or fewer subnodes in a round")


def _count_concurrent_trainers(scenario: Scenario) -> int:
    """Return a lower bound, since other policies may select a single subnode."""
    selection, initial_subnode_count = scenario.selection, scenario.federation.subnodes or 1
    if selection.policy == "all":
        return initial_subnode_count
    if selection.policy != "random":
        return 1
    selected_count = math.ceil(initial_subnode_count * (selection.fraction or 0.5))
    return min(selected_count, scenario.radio.resource_blocks or selected_count) if scenario.radio else selected_count
