"""S22 under `[privacy]`: the sum of the terms modulo 2^32. A masked sum stays masked until all cells' sums merge."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cellfed_core.aggregation.aggregate import Aggregate
from cellfed_core.aggregation.stale_terms import convert_term
from cellfed_core.aggregation.transforms.base import SumPlan, Update
from cellfed_core.aggregation.transforms.quantization import exceeds_bound
from cellfed_core.common.seeds import derive_seed
from cellfed_core.config import Scenario
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.variants.registry import VariantRegistry
from cellfed_core.privacy.updates import ClippedUpdate, get_sections
from cellfed_core.privacy.word_encoding import Words
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import ProtocolError
from central_node.link.session import Session
from central_node.rounds.accumulators.base import Accumulator
from central_node.rounds.training import Upload


@dataclass
class WordSumAccumulator(Accumulator):
    """Adds up plain or masked terms. Only a plain term's norm can be checked."""

    scenario: Scenario
    variants: VariantRegistry
    progress: Progress

    def begin_round(self, request: pb.SumRequest, selected: Sequence[Session]) -> None:
        self._request, self._total = request, np.zeros(request.word_count, np.uint32)
        for session in selected:
            session.link.limit_payload(max(self._total.nbytes, self.variants[session.member.variant].max_upload_bytes))

    def extend_instruction(self, instruction: pb.TrainingInstruction, session: Session) -> None:
        instruction.term.CopyFrom(self._request.term)
        instruction.term.share = instruction.term.share or session.member.training_rows / self._request.row_count

    async def add_upload(self, session: Session, upload: Upload, instruction: pb.TrainingInstruction) -> str | None:
        if self._request.is_aborted:
            return "too few neighbours to mask with"
        term, word_count = instruction.term, len(self._total)
        sections = get_sections(self.variants[session.member.variant].layout)
        if is_buffered := self.scenario.federation.timing == "buffered":
            word_count = math.ceil(ClippedUpdate(sections).size / (term.quantization.lane_count or 1))
        words = parse_term(upload.payload, word_count)
        if not self.scenario.privacy.secure_aggregation and exceeds_bound(words, term):
            raise ProtocolError("an update that is not clipped")
        staleness = self.progress.finished_rounds - instruction.version
        if is_buffered and (staleness or term != self._request.term):
            seed = derive_seed(self.scenario.seed, "stale term", session.id, instruction.version)
            update = Update(sections, words=words, term=term, seed=seed)
            plan = SumPlan(sections, self.progress, None, 1)
            convert_term(update, self._request.term, staleness, self.scenario, plan)
            words = update.words
        self._total += words
        return None

    async def close_round(self, result: pb.AggregationResult) -> Aggregate:
        return Aggregate(words=self._total)


def parse_term(payload: memoryview, word_count: int) -> Words:
    """Return the `word_count` words in `payload`."""
    if len(payload) != 4 * word_count:
        raise ProtocolError(f"{len(payload)} bytes instead of a private sum's term of {4 * word_count}")
    return np.frombuffer(payload, np.uint32)
