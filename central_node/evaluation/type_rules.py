"""S703, S904: rules that decide from a test result whether a subnode is individualized."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cellfed_core.common.registry import Registry
from cellfed_core.protocol import pb


@dataclass(frozen=True)
class Evidence:
    """The input of a type rule: a test result, with the threshold and margin that apply to it."""

    individualized: bool
    """True if the subnode was individualized before the test."""
    result: pb.TestResult
    threshold: float
    margin: float

    def has_personalization_gain(self, min_gain: float) -> bool:
        """Return True if the gain exceeds `min_gain`. If only flags were reported, return `global_above`."""
        return self.result.gain > min_gain if self.result.HasField("gain") else self.result.global_above


type_rules: Registry[Callable[[Evidence], bool]] = Registry("type rule")
"""A rule returns True for individualized. A custom rule receives both losses, like `compare`."""


@type_rules
def threshold(evidence: Evidence) -> bool:
    """Fig. 8A, 8B: switch the type if the loss of the current model in `evidence` is above the threshold."""
    return not evidence.result.individualized_above if evidence.individualized else evidence.result.global_above


@type_rules
def compare(evidence: Evidence) -> bool:
    """Individualize if the gain in `evidence` exceeds the margin."""
    return evidence.has_personalization_gain(min_gain=evidence.margin)


@type_rules
def compare_then_threshold(evidence: Evidence) -> bool:
    """Fig. 10A: individualize if `evidence` shows a positive gain and a global loss above the threshold."""
    return evidence.has_personalization_gain(min_gain=0) and evidence.result.global_above


@type_rules
def threshold_then_compare(evidence: Evidence) -> bool:
    """Fig. 10B: individualize if `evidence` shows a personalized loss within the threshold and a positive gain."""
    return not evidence.result.individualized_above and evidence.has_personalization_gain(min_gain=0)


@type_rules
def global_only(evidence: Evidence) -> bool:
    """Individualize if the global loss in `evidence` is above the threshold."""
    return evidence.result.global_above


@type_rules
def own_only(evidence: Evidence) -> bool:
    """Individualize unless the personalized loss in `evidence` is above the threshold."""
    return not evidence.result.individualized_above


class ModelTestScope(NamedTuple):
    """The models that a test covers, and the name of the rule that evaluates its result."""

    rule: str
    tests_global: bool = False
    tests_personalized: bool = False
    tests_candidates: bool = False
    personalized_first: bool = False
    """The global model is sent only if the personalized model's loss is not above the threshold."""


_INDIVIDUALIZED_SCOPES = {
    scope.rule: scope
    for scope in (
        ModelTestScope("threshold", tests_personalized=True),
        ModelTestScope("compare_then_threshold", tests_global=True, tests_personalized=True),
        ModelTestScope("threshold_then_compare", tests_global=True, tests_personalized=True, personalized_first=True),
        ModelTestScope("global_only", tests_global=True),
        ModelTestScope("own_only", tests_personalized=True),
    )
}


def get_test_scope(rule: str, individualized: bool) -> ModelTestScope:
    """Return the test scope under `rule` for a subnode that is currently `individualized` or global."""
    if rule not in _INDIVIDUALIZED_SCOPES:
        return ModelTestScope(rule, tests_global=True, tests_candidates=True)
    return _INDIVIDUALIZED_SCOPES[rule] if individualized else ModelTestScope("threshold", tests_global=True)
