"""S22: runs the update transforms on a method's bundles, and encodes the result."""

import math

import numpy as np
from google.protobuf.message import Message

from cellfed_core.aggregation.transforms import create_transforms, transform_model, transform_update
from cellfed_core.aggregation.transforms.masking import Masking
from cellfed_core.attacks.corruption import corrupt_bundles
from cellfed_core.common.seeds import derive_seed
from cellfed_core.config import SubnodeSettings
from cellfed_core.errors import CellfedError
from cellfed_core.methods.bundles import MODEL, Bundles
from cellfed_core.methods.weights import Weights
from cellfed_core.privacy.updates import ClippedUpdate, get_sections
from cellfed_core.privacy.word_encoding import Words
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import EncodedPart
from cellfed_core.protocol.framing import ProtocolError
from cellfed_core.protocol.layout import Layout, Vector
from subnode.client.bundle_encoding import encode_bundles
from subnode.client.connection import Connection
from subnode.privacy.statistics_terms import build_statistics_term


class UnsupportedMethodError(CellfedError):
    """The method is incompatible with the run in every round, so the subnode disconnects."""


class Uploader:
    """Produces a subnode's uploads: encoded bundles, or under `[privacy]` the terms of sums."""

    def __init__(self, subnode_id: str, settings: SubnodeSettings, profile: pb.DataProfile) -> None:
        self._id, self._settings, self._profile = subnode_id, settings, profile
        transforms = create_transforms(settings)
        self._steps = [transform.apply for transform in transforms]
        self._masking = next((transform for transform in transforms if isinstance(transform, Masking)), None)

    @property
    def _weighted_rows(self) -> int:
        return self._profile.weighted_training_rows or self._profile.training_rows

    @property
    def sample_count(self) -> int:
        """An upload's weight in aggregation. Under `[privacy]`, sample weights scale the term instead."""
        return self._profile.training_rows if self._settings.privacy.active_setting else self._weighted_rows

    async def handle_signal(self, connection: Connection, signal: Message) -> None:
        """Handle a secure aggregation or statistics `signal`, and respond on `connection`."""
        if isinstance(signal, pb.StatisticsRequest) and self._settings.privacy.active_setting:
            words = self._mask_words(build_statistics_term(self._settings, self._profile, signal))
            await connection.send(pb.StatisticsUpload(), words.view(np.uint8).data)
        elif not self._masking:
            raise ProtocolError(f"an unexpected {type(signal).__name__}")
        elif (response := self._masking.handle_signal(signal)) is not None:
            await connection.send(response)

    def encode_upload(
        self, bundles: Bundles, received: Bundles, instruction: pb.TrainingInstruction, feedback: dict[str, Vector]
    ) -> list[EncodedPart]:
        """Encode the trained `bundles` relative to `received` as `instruction` specifies, and update `feedback`."""
        if self._settings.attack.is_attacker(self._id) and self._settings.sum_only_setting:
            bundles = corrupt_bundles(self._settings, instruction.version + 1, {self._id: (bundles, received)})[
                self._id
            ]
        trained, base = bundles.get(MODEL), received.get(MODEL)
        seed = derive_seed(self._settings.seed, "transforms", self._id, instruction.version)
        if not (setting := self._settings.privacy.active_setting):
            if self._steps and MODEL in bundles and not instruction.catch_up:
                bundles = bundles | {MODEL: transform_model(self._steps, trained, base, seed=seed)}
            return encode_bundles(bundles, received, instruction.forms, instruction.version, feedback, seed)
        assert isinstance(base, Weights)
        if len(bundles) > 1 or not isinstance(trained, Weights) or trained.vectors.keys() != base.vectors.keys():
            raise UnsupportedMethodError(
                f"the method {self._settings.federation.method!r} uploads {list(bundles)}; "
                f'under {setting} an upload is the whole "model" and no more'
            )
        weight = self._weighted_rows / self.sample_count if self.sample_count else 1.0
        update = transform_update(self._steps, trained, base, term=instruction.term, weight=weight, seed=seed)
        return self._build_term_parts(update.words)

    def encode_failed_upload(
        self, upload: pb.LocalModelUpload, layout: Layout, term: pb.TermInstruction
    ) -> list[EncodedPart]:
        """Under `epsilon`, clear `upload.failure`, which depends on the rows, and return a zero `term`."""
        if not self._settings.privacy.epsilon or (self._masking and not self._masking.can_mask):
            return []
        upload.failure = ""
        word_count = math.ceil(ClippedUpdate(get_sections(layout)).size / (term.quantization.lane_count or 1))
        return self._build_term_parts(self._mask_words(np.zeros(word_count, np.uint32)))

    def _mask_words(self, words: Words) -> Words:
        if self._masking:
            self._masking.mask_words(words)
        return words

    def _build_term_parts(self, words: Words) -> list[EncodedPart]:
        header = pb.PartHeader(name="masked" if self._masking else "clipped", size=words.nbytes)
        return [EncodedPart(header, words.view(np.uint8).data)]
