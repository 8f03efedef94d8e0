"""Detects divergence on unscaled rows. Gradient clipping keeps the loss finite, so only the final metric shows it."""

import logging

from cellfed.api.results import Result
from cellfed_core.models import BUILT_IN_LOSSES
from cellfed_core.storage.model_files import read_model_spec

# A quantile loss, for example, has its minimum at a few times the RMSE of the mean target.
MAX_ERROR_RATIO = 10


def warn_of_divergence(result: Result) -> None:
    """Log a warning if `result` was trained on unscaled rows and is no better than the trivial baseline."""
    if result.scenario.data.scaling == "none" and _is_divergence_likely(result):
        logging.getLogger("cellfed").warning(
            "The model does not beat the trivial baseline. Its rows are unscaled, on which training often diverges: "
            'try data.scaling = "pooled", or a lower training.learning_rate.'
        )


def _is_divergence_likely(result: Result) -> bool:
    metric, mean, baseline = result.summary["metric"], result.mean, result.trivial
    if baseline is None or mean is None:
        return baseline is not None
    if mean > baseline if metric["higher_is_better"] else mean < baseline:
        return False
    if result.scenario.training.loss in (None, *BUILT_IN_LOSSES):
        return True
    # A custom loss, such as one with class weights, may intentionally lower the task's metric.
    if not metric["higher_is_better"]:
        return mean > MAX_ERROR_RATIO * baseline
    balanced_accuracy = metric["others"].get("balanced_accuracy")
    model_path = min(result.directory.models.glob("*.safetensors"), default=None)
    if balanced_accuracy is None or model_path is None:
        return False
    return bool(balanced_accuracy * len(read_model_spec(model_path).classes) <= 1)
