"""Weights a term of a private sum: by its rows, or equally under `epsilon`."""

from cellfed_core.aggregation.transforms.base import SumPlan, Update, UpdateTransform
from cellfed_core.privacy import secure_random
from cellfed_core.protocol import pb


class Weighting(UpdateTransform):
    """Sets `Update.weight`, by which the encodings multiply the values."""

    def get_enabling_setting(self) -> str:
        return self.settings.privacy.active_setting

    def prepare_sum(self, plan: SumPlan) -> None:
        self.plan = plan
        if self.settings.privacy.epsilon:
            plan.term.share = 1 / plan.max_term_count

    def apply(self, update: Update) -> None:
        sample_weight = 1.0 if self.settings.privacy.epsilon else update.weight
        update.weight = update.term.share * sample_weight * draw_secret_factor(update.term)

    def invert(self, aggregate: Update) -> None:
        """Return to the unweighted sum. Without `epsilon`, the encodings have divided by the total weight."""
        if self.settings.privacy.epsilon:
            aggregate.vector = aggregate.vector * self.plan.max_term_count


def draw_secret_factor(term: pb.TermInstruction) -> float:
    """Return a random scale if `term.repeated`, else 1. Otherwise two sums' difference would leak dropped terms."""
    return float(secure_random.draw_uniform(1)[0]) if term.repeated else 1.0
