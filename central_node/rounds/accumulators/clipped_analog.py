"""S22 under analog access and `privacy.epsilon`: the clipped terms superpose, and the coordinator adds the noise.

Every term is given the same weight, and its public norm bound in place of its norm. Power control, repetitions, outlier
rejection and discarded sums therefore do not depend on any subnode's rows.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from cellfed_core.aggregation.transforms.quantization import decode_term, exceeds_bound
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import ProtocolError
from cellfed_core.protocol.layout import Vector
from central_node.link.session import Session
from central_node.rounds.accumulators.analog import AnalogAccumulator, AnalogEstimator, AnalogUpdate
from central_node.rounds.accumulators.word_sum import parse_term
from central_node.rounds.training import Upload
from central_node.selection.private import DataIndependentEstimator


class ClippedAnalogEstimator(AnalogEstimator, DataIndependentEstimator):
    """Estimates the costs of an analog round without the subnodes' row counts."""


class ClippedAnalogAccumulator(AnalogAccumulator):
    """Its aggregate is the received mean of the decoded terms, and `samples` is their number."""

    def begin_round(self, request: pb.SumRequest, selected: Sequence[Session]) -> None:
        self._updates, self._request = {}, request
        for session in selected:
            session.link.limit_payload(
                max(4 * request.word_count, self.variants[session.member.variant].max_upload_bytes)
            )

    def extend_instruction(self, instruction: pb.TrainingInstruction, session: Session) -> None:
        instruction.term.CopyFrom(self._request.term)

    def count_dedicated_bytes(self, upload: Upload) -> int:
        return upload.size - len(upload.payload)

    async def add_upload(self, session: Session, upload: Upload, instruction: pb.TrainingInstruction) -> str | None:
        if exceeds_bound(words := parse_term(upload.payload, self._request.word_count), instruction.term):
            raise ProtocolError("an update that is not clipped")
        values, max_norm = decode_term(words, instruction.term)
        self._updates[session.id] = AnalogUpdate(session, 1, values, np.empty(0), max_norm)
        return None

    def compute_interference_w(self) -> Mapping[int, float]:
        """Each cell has a separate block, since a term would reach another cell's sum through an unbounded fade."""
        return {}

    def _decode_mean(self, values: Vector, updates: Sequence[AnalogUpdate], sample_count: int) -> Vector:
        return values
