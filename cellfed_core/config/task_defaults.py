"""Per-task defaults for the model and the training, for a scenario that does not set them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cellfed_core.config.schema.learning import Training


class TaskDefaults(NamedTuple):
    """The default `[model]` table and learning rate of one task."""

    model: dict[str, Any]
    learning_rate: float


DEFAULTS_BY_TASK = {
    "position": TaskDefaults({"structure": "places", "hidden": [128, 128]}, 1.0),
    "beam": TaskDefaults({}, 0.4),
    "channel": TaskDefaults({}, 0.4),
}
"""The defaults of a scenario that sets part of the training."""
AUTO_TUNED_DEFAULTS_BY_TASK = DEFAULTS_BY_TASK | {
    "regression": TaskDefaults({"structure": "periodic"}, 0.1),
    "classification": TaskDefaults({"structure": "periodic"}, 0.3),
    "multilabel": TaskDefaults({"structure": "periodic"}, 0.3),
    "beam": TaskDefaults({"structure": "periodic"}, 0.4),
}
"""The starting point of a scenario that sets neither the network nor the training."""
# Any of these `[model]` keys implies the plain MLP or another explicit architecture.
ARCHITECTURE_KEYS = {"structure", "hidden", "dropout", "signalling", "individualized_layers", "start_from"}
STEP_SIZE_KEYS = {"optimizer", "momentum", "loss", "clip_norm"}
# Any of these keys disables the default of `training.auto_tune`.
MANUAL_KEYS = {
    "model": ARCHITECTURE_KEYS | {"alignment"},
    "training": Training.model_fields.keys() - {"device", "auto_tune"},
}


def apply_task_defaults(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the raw scenario `settings` with the defaults of `data.task` added."""
    tables = [settings.get(name, {}) for name in ("data", "model", "training", "privacy", "lifecycle")]
    if not all(isinstance(table, Mapping) for table in tables):
        return settings
    data, model, training, privacy, lifecycle = map(dict, tables)
    task, is_scaled = str(data.get("task", "regression")), data.get("scaling") != "none"
    is_manual = model.keys() & MANUAL_KEYS["model"] or training.keys() & MANUAL_KEYS["training"]
    # Under epsilon, losses must not steer the training. In a life cycle, rounds are validated on different rows.
    can_tune = is_scaled and not (is_manual or privacy.get("epsilon") or lifecycle.get("enabled"))
    if can_tune and (defaults := AUTO_TUNED_DEFAULTS_BY_TASK.get(task)):
        training_defaults = {"learning_rate": defaults.learning_rate, "auto_tune": True}
        return {**settings, "model": defaults.model | model, "training": training_defaults | training}
    defaults = DEFAULTS_BY_TASK.get(task)
    if defaults is None or model.keys() & ARCHITECTURE_KEYS:
        return settings
    options = training.get("optimizer_options")
    training_keys = {*training, *(options if isinstance(options, Mapping) else ())}
    uses_default_step = is_scaled and not training_keys & STEP_SIZE_KEYS
    rate_defaults = {"learning_rate": defaults.learning_rate} if uses_default_step else {}
    model_defaults = defaults.model if is_scaled else {}
    return {**settings, "model": {**model_defaults, **model}, "training": {**rate_defaults, **training}}


def remove_training_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the complete `settings` without `training.auto_tune` and the keys that disable its default."""
    tables = {
        name: {key: value for key, value in settings[name].items() if key not in {*keys, "auto_tune"}}
        for name, keys in MANUAL_KEYS.items()
    }
    return {**settings, **tables}
