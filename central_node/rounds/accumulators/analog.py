"""S22 under `uplink.access = "analog"`: selected subnodes transmit simultaneously; only the sum is forwarded.

subnodes                     central node             management node
    | --- LocalModelUpload ----> |                         |   individually: sample count, scale and buffers
    | === AnalogSum ===========> |                         |   all updates together, on one block
    |                            | --- SummedUpdate -----> |

Each update actually arrives on its subnode's stream. The central node emulates the channel and sums them.
Each cell receives a separate sum. All cells use the same block, so they interfere.
"""

import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cellfed_core.aggregation.aggregate import Aggregate
from cellfed_core.aggregation.compressors import compressors
from cellfed_core.aggregation.compressors.sign import compute_majority_vote
from cellfed_core.common.seeds import create_generator
from cellfed_core.common.vector_math import compute_distance
from cellfed_core.config import Scenario
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.variants.registry import Variant, VariantRegistry
from cellfed_core.errors import escape_unprintable
from cellfed_core.methods.bundles import MODEL, get_bundle_name
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import VersionedVector, decode, split_payload
from cellfed_core.protocol.framing import ProtocolError
from cellfed_core.protocol.layout import FEDERATED_PARTS, Layout, Vector, compute_raw_size
from cellfed_core.radio.analog import AnalogScheme, create_scheme
from cellfed_core.radio.analog.coding import decode_symbols, encode_values
from cellfed_core.radio.analog.superposition import Superposition, sample_subchannels
from cellfed_core.radio.emulator import RadioEmulator
from central_node.link.session import Session
from central_node.rounds.accumulators.base import Accumulator
from central_node.rounds.estimates import CandidateEstimator, RoundLoad
from central_node.rounds.training import Upload

log = logging.getLogger("cellfed")

# The largest norm sets every subnode's amplitude, so an update above this multiple of the median is rejected.
OUTLIER_FACTOR = 100
# A sum is discarded if its SNR is this far below both 0 dB and uplink.min_snr_db.
UNUSABLE_MARGIN_DB = 20


class AnalogUpdate(NamedTuple):
    """One subnode's decoded difference: trainable `values` with their `norm`, and `buffers`."""

    session: Session
    sample_count: int
    values: Vector
    buffers: Vector
    norm: float


class AnalogEstimator(CandidateEstimator):
    """Estimates round costs under analog access."""

    @cached_property
    def _symbol_count(self) -> int:
        layout = _get_federated_layout(next(iter(self.variants.values())))
        values = np.ones(sum(part.trainable_size for part in layout.values()), np.float32)
        return len(encode_values(create_scheme(self.scenario), [values], draw_index=0)[0])

    def estimate_load(self, session: Session) -> RoundLoad:
        """Return the load of `session`. The sum's airtime does not depend on the senders."""
        load, radio, conditions = super().estimate_load(session), self.scenario.radio, session.radio_link.conditions
        assert radio and conditions
        airtime_s = self._symbol_count / radio.bandwidth_hz
        return RoundLoad(0.0, load.other_s + airtime_s, load.other_j + airtime_s * conditions.transmit_w)


@dataclass
class AnalogAccumulator(Accumulator):
    """Sums the updates by emulated over-the-air computation."""

    scenario: Scenario
    variants: VariantRegistry
    radio: RadioEmulator
    progress: Progress
    _updates: dict[str, AnalogUpdate] = field(default_factory=dict)
    _has_warned: bool = False

    def begin_round(self, request: pb.SumRequest, selected: Sequence[Session]) -> None:
        self._updates = {}

    def extend_instruction(self, instruction: pb.TrainingInstruction, session: Session) -> None:
        instruction.resource_block = 0
        for form in instruction.forms:
            form.difference = True

    def count_dedicated_bytes(self, upload: Upload) -> int:
        digital_bytes = sum(compute_raw_size(part.buffers) + 4 * self._is_vote for part in self._layout.values())
        return upload.size - max(len(upload.payload) - digital_bytes, 0)

    async def add_upload(self, session: Session, upload: Upload, instruction: pb.TrainingInstruction) -> str | None:
        layout, parts = self._layout, list(split_payload(upload.body.parts, upload.payload))
        if [(get_bundle_name(header), header.part) for header, _ in parts] != [(MODEL, part) for part in layout]:
            return 'other bundles than the whole "model", which is all that an analog sum can carry'
        values, buffers = [], []
        for encoded, part in zip(parts, layout.values(), strict=True):
            if not encoded.header.HasField("base_version") or encoded.header.HasField("base_name"):
                raise ProtocolError("an analog sum needs the difference from the model that was delivered")
            vector = decode(part, encoded, VersionedVector(instruction.version, np.zeros(part.size, part.dtype)))
            values.append(vector[: part.trainable_size])
            buffers.append(vector[part.trainable_size :])
        update = AnalogUpdate(session, upload.body.sample_count, np.concatenate(values), np.concatenate(buffers), 0.0)
        if not math.isfinite((norm := compute_distance(update.values)) + compute_distance(update.buffers)):
            return "non-finite values"
        if not update.sample_count:
            return "a sample count of 0"
        self._updates[session.id] = update._replace(norm=norm)
        return None

    def compute_interference_w(self) -> Mapping[int, float]:
        network, interference_w = self.radio.network, defaultdict[int, float](float)
        assert network
        for cell, updates in self._screen_updates().items() if network.settings.cells > 1 else ():
            gains = network.compute_gains([update.session.id for update in updates], self.progress.planned_s)
            received_w = self._build_superposition(updates).power_w @ gains[:, 1:]
            for site, power_w in zip(network.links.nearby_sites[cell, 1:], received_w, strict=True):
                if power_w:
                    interference_w[int(site)] += power_w
        return interference_w

    async def close_round(self, result: pb.AggregationResult) -> Aggregate:
        updates_by_cell, aggregate, federation = self._screen_updates(), Aggregate(), self.scenario.federation
        accepted = [update for updates in updates_by_cell.values() for update in updates]
        result.update_norms.update({update.session.id: update.norm for update in accepted})
        for subnode in sorted(self._updates.keys() - result.update_norms.keys()):
            norm, median_norm = self._updates[subnode].norm, self._compute_median_norm()
            result.rejected[subnode] = f"an oversized update: {norm:.3g}, where {median_norm:.3g} is typical"
            self._updates[subnode].session.record_rejection(result.rejected[subnode])
        self._updates = {}
        if federation.central_nodes > 1 or len(accepted) >= federation.quorum:
            for cell, updates in updates_by_cell.items():
                aggregate = aggregate.merge(await self._receive_sum(cell, updates))
            self.radio.synchronize_links([update.session.radio_link for update in accepted])
        return aggregate

    def _compute_median_norm(self) -> float:
        return statistics.median_low([update.norm for update in self._updates.values() if update.norm] or [0.0])

    def _screen_updates(self) -> dict[int, list[AnalogUpdate]]:
        """Return the updates that are not outliers, by serving cell."""
        updates_by_cell, max_norm = defaultdict(list), OUTLIER_FACTOR * self._compute_median_norm()
        assert self.radio.network
        for subnode, cell in zip(ids := sorted(self._updates), self.radio.network.get_serving_cells(ids), strict=True):
            if self._updates[subnode].norm <= max_norm or not self.scenario.federation.reject_outliers:
                updates_by_cell[int(cell)].append(self._updates[subnode])
        return updates_by_cell

    def _build_superposition(self, updates: Sequence[AnalogUpdate], interference_w: float = 0.0) -> Superposition:
        settings, network = self.scenario.uplink, self.radio.network
        assert network
        links = [update.session.radio_link for update in updates]
        sample_counts = np.array([1 if self._is_vote else update.sample_count for update in updates], float)
        ids, scheme, elapsed_s = [link.subnode for link in links], self._scheme, self.progress.planned_s
        values = [np.sign(update.values) if self._is_vote else update.values for update in updates]
        return Superposition(
            scheme,
            encode_values(scheme, values, self._draw_index),
            sample_counts / sample_counts.sum(),
            sample_subchannels(
                network.fading, network.get_keys(ids), scheme.antenna_count, self._draw_index, elapsed_s
            ),
            network.compute_gains(ids, elapsed_s)[:, 0],
            np.array([link.conditions.transmit_w for link in links if link.conditions]),
            network.noise_w + interference_w,
            settings.estimate_error,
            updates[0].norm if self.scenario.privacy.epsilon else None,
        )

    async def _receive_sum(self, cell: int, updates: Sequence[AnalogUpdate]) -> Aggregate:
        """Transmit `updates` to the site of `cell`. Return their mean, or list them as lost if it is unusable."""
        settings, links = self.scenario.uplink, [u.session.radio_link for u in updates]
        superposition = self._build_superposition(updates, interference_w := self.radio.interference_w.get(cell, 0.0))
        repetitions = settings.repetitions or superposition.compute_repetitions(settings.min_snr_db)
        stream = f"analog {cell}" if cell else "analog"
        rng = create_generator(self.scenario.seed, stream, self._draw_index)
        received = superposition.simulate_reception(rng, repetitions)
        report = pb.AnalogSum(
            values=len(received.sum),
            repetitions=repetitions,
            cut_off=round(superposition.truncated_fraction, 6),
            expected_error=superposition.compute_expected_error(repetitions),
            weakest=links[superposition.limiting_index].subnode,
            interference_w=interference_w,
        )
        if self.scenario.privacy.epsilon:  # The measured error depends on the rows.
            report.snr_db = round(superposition.compute_margin_db(report.expected_error), 2)
        else:
            report.mean_squared_error = received.error
            if received.power and received.error:
                report.snr_db = round(10 * math.log10(received.power / received.error), 2)
        report.discarded = bool(error_reason := self._validate_snr(superposition, report))
        assert self.scenario.radio
        airtime_s = len(received.sum) * repetitions / self.scenario.radio.bandwidth_hz
        await self.radio.charge_superposition(links, airtime_s, superposition.power_w.tolist(), report)
        if error_reason:
            return Aggregate(lost={link.subnode: error_reason for link in links})
        sample_count = sum(update.sample_count for update in updates)
        header = pb.SummedUpdate(samples=sample_count, whole_buffers=True)
        values = decode_symbols(self._scheme, received.sum, len(updates[0].values), self._draw_index)
        return Aggregate(mean=self._decode_mean(values, updates, sample_count), header=header)

    def _validate_snr(self, superposition: Superposition, report: pb.AnalogSum) -> str | None:
        """Return an error message if the sum in `report` is unusable. Warn once if the SNR is below `min_snr_db`."""
        min_snr_db = self.scenario.uplink.min_snr_db
        noise_db = superposition.compute_margin_db(superposition.noise_error / report.repetitions)
        margin_db = superposition.compute_margin_db(report.expected_error)
        is_unusable = margin_db < min(min_snr_db, 0) - UNUSABLE_MARGIN_DB
        if not is_unusable and noise_db >= min_snr_db:
            return None
        remedy = f"{report.weakest} has the weakest link, so raise its transmit power or leave it out"
        if report.interference_w > superposition.noise_w / 2:
            remedy = "the other cells' interference exceeds the noise, so select fewer cell-edge subnodes"
        if is_unusable and self._is_limited_by_cutoff(superposition):
            remedy = "lower uplink.cutoff or uplink.estimate_error"
        error_reason = escape_unprintable(
            f"the analog sum's SNR is {margin_db if is_unusable else noise_db:.1f} dB at repetitions = "
            f"{report.repetitions}, and uplink.min_snr_db is {min_snr_db:g}; {remedy}"
        )
        if not self._has_warned:
            consequence = "is not used, and its uploads are lost" if is_unusable else "is still used"
            log.warning(
                "round %d: %s. This sum %s; the trace has the later ones",
                self.progress.round,
                error_reason,
                consequence,
            )
        self._has_warned = True
        return error_reason if is_unusable else None

    def _is_limited_by_cutoff(self, superposition: Superposition) -> bool:
        """Return True if truncation or estimation errors, and not the noise, cause most of the error."""
        is_distorted = superposition.truncated_fraction or superposition.estimate_error
        return bool(is_distorted) and superposition.noise_error < superposition.compute_expected_error(1) / 2

    def _decode_mean(self, values: Vector, updates: Sequence[AnalogUpdate], sample_count: int) -> Vector:
        """Return each part's received `values` or their vote, then the mean buffers of `updates`, as float64."""
        buffers = np.asarray(sum(u.sample_count / sample_count * u.buffers.astype(float) for u in updates))
        segments, start = [], 0
        for part in self._layout.values():
            span = slice(start, start := start + part.trainable_size)
            part_values, buffer_count = values[span], part.size - part.trainable_size
            if self._is_vote:
                scale = np.median([np.abs(update.values[span]).max(initial=0) for update in updates])
                part_values = compute_majority_vote(part_values, float(scale))
            segments += [part_values, buffers[:buffer_count]]
            buffers = buffers[buffer_count:]
        return np.concatenate(segments, dtype=float)

    @cached_property
    def _scheme(self) -> AnalogScheme:
        return create_scheme(self.scenario)

    @property
    def _draw_index(self) -> int:
        return self.progress.round + self.progress.lost_rounds

    @property
    def _is_vote(self) -> bool:
        """True if the signs are transmitted with equal weights, and each part's float32 magnitude digitally."""
        name = self.scenario.uplink.compression
        return name != "none" and compressors[name].majority_vote and not self.scenario.privacy.epsilon

    @property
    def _layout(self) -> Layout:
        return _get_federated_layout(next(iter(self.variants.values())))


def _get_federated_layout(variant: Variant) -> Layout:
    return {part: layout for part, layout in sorted(variant.layout.items()) if part in FEDERATED_PARTS}
