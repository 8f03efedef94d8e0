"""Encodes as words whatever `Quantization` has not encoded."""

import numpy as np

from cellfed_core.aggregation.transforms.base import SumPlan, Update, UpdateTransform
from cellfed_core.privacy.update_scale import UpdateScale
from cellfed_core.privacy.updates import WeightedUpdate, encode_bounded_term
from cellfed_core.privacy.word_encoding import decode_values


class FixedPoint(UpdateTransform):
    """Without `epsilon`: appends the `WeightedUpdate` words, in ranges that follow the last sum's magnitudes."""

    _scale: UpdateScale | None = None

    def get_enabling_setting(self) -> str:
        return "" if self.settings.privacy.epsilon else self.settings.privacy.active_setting

    def prepare_sum(self, plan: SumPlan) -> None:
        self._scale = self._scale or UpdateScale(plan.progress, len(plan.sections.tensor_sizes))
        plan.term.format.CopyFrom(self._scale.select_format(plan.max_term_count))
        if plan.term.quantization.lane_count:
            plan.term.format.words_per_value = 0
        plan.word_count += WeightedUpdate(plan.sections, plan.term.format).size

    def apply(self, update: Update) -> None:
        words = WeightedUpdate(update.sections, update.term.format).encode_term(update.vector, update.weight)
        update.words = np.concatenate([update.words, words])

    def invert(self, aggregate: Update) -> None:
        assert self._scale
        codec = WeightedUpdate(aggregate.sections, aggregate.term.format)
        aggregate.words, words = np.split(aggregate.words, [-codec.size])
        aggregate.vector, magnitudes = codec.decode_sum(words)
        aggregate.weight = magnitudes.total_weight
        aggregate.discard_reason = self._scale.adapt_format(magnitudes, aggregate.term_count)


class BoundedFixedPoint(UpdateTransform):
    """Under `epsilon`: one word for each value of the clipped vector."""

    def get_enabling_setting(self) -> str:
        return "privacy.epsilon" if self.settings.privacy.epsilon and self.settings.uplink.compression == "none" else ""

    def prepare_sum(self, plan: SumPlan) -> None:
        plan.word_count = plan.value_count

    def apply(self, update: Update) -> None:
        update.words = encode_bounded_term(update.vector, update.weight)

    def invert(self, aggregate: Update) -> None:
        aggregate.vector = decode_values(aggregate.words) if len(aggregate.words) else aggregate.vector
