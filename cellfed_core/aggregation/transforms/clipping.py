"""Differential privacy: each subnode clips its update, and the coordinator adds noise to the sum.

McMahan et al., "Learning Differentially Private Recurrent Language Models", ICLR 2018. The clip norms follow the
median, after Andrew et al., "Differentially Private Learning with Adaptive Clipping", NeurIPS 2021.
"""

import logging
import math

import numpy as np

from cellfed_core.aggregation.requirements import SUMS_UPLOADS, Capability, Declaration
from cellfed_core.aggregation.transforms.base import SumPlan, Update, UpdateTransform
from cellfed_core.privacy.batch_norm import normalize_statistics
from cellfed_core.privacy.updates import STATISTICS_FRACTION, VOTE_FRACTION, ClippedUpdate

log = logging.getLogger("cellfed")

INITIAL_CLIP_NORM = 1.0
# A clip norm's logarithm changes by at most CLIP_LEARNING_RATE per round, and by half that if the noise on the votes'
# mean equals VOTE_NOISE_SCALE.
CLIP_LEARNING_RATE, VOTE_NOISE_SCALE = 0.5, 0.5
# The step of the running statistics is multiplied by min(1, MAX_STATISTICS_GAIN / (1 + r^2)), where r is the norm of
# their noise over their clip norm. Above 2, the noise would sustain the error that sets the clip norm.
MAX_STATISTICS_GAIN = 1.5
# Over this final fraction of the rounds, the running statistics' step decays linearly to average the noise.
STATISTICS_DECAY_FRACTION = 0.2
# A warning is logged if the noise on each value of the mean update exceeds this multiple of the clip norm.
MAX_USEFUL_NOISE = 0.5


class Clipping(UpdateTransform):
    """Replaces `Update.vector` by the `ClippedUpdate` vector, whose L2 norm is at most 1."""

    declaration = Declaration(
        requires={
            Capability.SUMMABLE_ENCODING: "to bound each subnode's effect on the sum",
            Capability.BOUNDED_CHANNEL: "to bound each subnode's effect on the sum",
        },
        withholds=SUMS_UPLOADS | {Capability.DATA_DEPENDENT_CONTROL: "keeps them from influencing the run"},
    )

    def get_enabling_setting(self) -> str:
        return "privacy.epsilon" if self.settings.privacy.epsilon else ""

    def prepare_sum(self, plan: SumPlan) -> None:
        self.plan, codec = plan, ClippedUpdate(plan.sections)
        clip_norms = [INITIAL_CLIP_NORM if math.isinf(limit) else limit for limit in codec.max_clip_norms]
        stored_norms = plan.progress.clip_norms
        if len(plan.sections.statistics) and not plan.progress.has_normalized_statistics:
            stored_norms = stored_norms[: len(clip_norms) - 1]
        clip_norms[: len(stored_norms)] = stored_norms
        plan.term.clip_norms[:], plan.value_count = np.minimum(clip_norms, codec.max_clip_norms).tolist(), codec.size

    def apply(self, update: Update) -> None:
        assert update.base is not None
        offset = 0
        for part, previous in sorted(update.base.vectors.items()):
            normalize_statistics(update.base.layout[part], previous, update.vector[offset : offset + len(previous)])
            offset += len(previous)
        update.vector = ClippedUpdate(update.sections).build_clipped_vector(update.vector, update.term.clip_norms)

    def invert(self, aggregate: Update) -> None:
        """Release the noisy mean. A Poisson sample is divided by its expected size."""
        budget, progress, clip_norms = self.plan.budget, self.plan.progress, list(aggregate.term.clip_norms)
        assert budget
        rate = budget.sampling_rate
        sensitivity = (aggregate.term.quantization.sensitivity or 1) * self.plan.max_channel_gain
        sensitivity *= self.plan.max_term_weight
        noisy_sum = sensitivity * budget.release_noisy_sum(
            aggregate.vector / sensitivity, budget.noise_multiplier, rate, "S22", clip_norms=clip_norms
        )
        term_count = max(rate * self.plan.max_term_count, 1) if rate < 1 else aggregate.term_count
        noise, codec = sensitivity * budget.noise_multiplier / term_count, ClippedUpdate(aggregate.sections)
        aggregate.vector, votes = codec.decode_update_and_votes(noisy_sum / term_count, clip_norms)
        clip_step = CLIP_LEARNING_RATE / (1 + (noise / VOTE_NOISE_SCALE) ** 2 / VOTE_FRACTION)
        progress.clip_norms = np.multiply(clip_norms, np.exp(clip_step * votes)).tolist()
        progress.has_normalized_statistics = True
        aggregate.vector[aggregate.sections.statistics] *= self._compute_statistics_gain(noise)
        if progress.round == 1 and noise > MAX_USEFUL_NOISE:
            log.warning(
                "privacy.epsilon = %g adds noise of %.2g clip norms to each value in every round, so the global model "
                "will learn little; raise privacy.epsilon, select more subnodes or lower rounds",
                self.settings.privacy.epsilon,
                noise,
            )

    def _compute_statistics_gain(self, noise: float) -> float:
        """Return the running statistics' step gain. It uses only public values like `noise`, so it costs no budget."""
        squared_noise_ratio = noise**2 * len(self.plan.sections.statistics) / STATISTICS_FRACTION
        remaining_fraction = max(1 - self.plan.progress.training_rounds / self.settings.budgeted_rounds, 0)
        decay = min(remaining_fraction / STATISTICS_DECAY_FRACTION, 1)
        return min(MAX_STATISTICS_GAIN / (1 + squared_noise_ratio), 1) * decay
