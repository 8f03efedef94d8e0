"""Local-only training: every subnode trains in every round, and nothing is shared."""

from collections.abc import Sequence

import cellfed
from cellfed import Server, Upload


@cellfed.method
class Local(cellfed.Method):
    """Baseline without federation: all layers stay on the subnode."""

    model_type = "local"
    scheduled = False

    def kept_layers(self, scenario: cellfed.Scenario) -> Sequence[str]:
        return ["*"]

    def aggregate(self, server: Server, uploads: Sequence[Upload]) -> None:
        """Do nothing: `uploads` contain no weights."""
