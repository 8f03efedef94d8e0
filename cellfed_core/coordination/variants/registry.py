"""Model variants: one per architecture and set of input and output sizes among the members. Most runs have one."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import xxhash

from cellfed_core.config import Scenario
from cellfed_core.config.schema.learning import StructureParameters
from cellfed_core.coordination.variants.architectures import ArchitectureAssigner
from cellfed_core.coordination.variants.previous_model import inherit_scaling_and_classes
from cellfed_core.coordination.variants.profiles import ColumnSchema, describe_column_mismatch, extract_column_schema
from cellfed_core.coordination.variants.scaling import compute_scalings
from cellfed_core.coordination.variants.warm_start import PreviousRun
from cellfed_core.data.readers.table import compute_natural_sort_key
from cellfed_core.errors import JoinRejectedError
from cellfed_core.models import PRESET_STRUCTURES, is_built_in_structure
from cellfed_core.models.frequencies import choose_frequency_count
from cellfed_core.privacy.sampling import get_effective_downlink
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import build_upload_form, compute_nominal_size, split_payload
from cellfed_core.protocol.framing import NO_PAYLOAD, FramedMessage, join_payloads
from cellfed_core.protocol.layout import FEDERATED_PARTS, PERSONALIZED_PARTS, parse_layout
from cellfed_core.protocol.model_specs import compute_variant_id, has_local_scaling
from cellfed_core.storage.model_files import read_model_spec
from cellfed_core.storage.run_directory import encode_file_name, write_atomically

MAX_VARIANTS = 256
MAX_BUNDLES_PER_UPLOAD = 4
MAX_PLAIN_UPLOAD_BYTES = 4 << 20


class Variant:
    """One model structure with its layout, nominal message sizes and initial weights."""

    def __init__(self, scenario: Scenario, model: pb.InitialModel, directory: Path) -> None:
        self.id = compute_variant_id(model.blueprint)
        self.model, self.columns = model, extract_column_schema(model.blueprint, scenario)
        self.layout = parse_layout(model.parts)
        self.federated_parts = [part for part in self.layout if part in FEDERATED_PARTS]
        self.can_be_individualized = any(part in PERSONALIZED_PARTS for part in self.layout)
        uplink = scenario.get_effective_link(scenario.uplink)
        self.upload_forms = [build_upload_form(uplink, part) for part in self.federated_parts]
        self.uplink_bits = self._count_encoded_bits(self.upload_forms)
        downlink = get_effective_downlink(scenario)
        self.downlink_bits = self._count_encoded_bits(
            build_upload_form(downlink, part) for part in self.federated_parts
        )
        self._is_signalled_by_seed = scenario.model.signalling == "seed"
        self._weights_file = directory / f"{self.id}.weights"

    @property
    def max_upload_bytes(self) -> int:
        """The upload size limit: MAX_BUNDLES_PER_UPLOAD models at 8 bytes per value, plus plain arrays."""
        return MAX_BUNDLES_PER_UPLOAD * sum(8 * part.size for part in self.layout.values()) + MAX_PLAIN_UPLOAD_BYTES

    def load_weights(self) -> memoryview:
        """Read the initial values of all parts. They are not cached, since they are rarely needed."""
        return memoryview(self._weights_file.read_bytes())

    def save_weights(self, weights: memoryview) -> None:
        """Write the initial `weights` and the model description to disk."""
        write_atomically(self._weights_file, weights)
        write_atomically(self._weights_file.with_suffix(".model"), self.model.SerializeToString())

    def save_profile(self, subnode: str, profile: pb.DataProfile) -> None:
        """Save `subnode`'s `profile` under per-subnode scaling, so that its model file can be written if it leaves."""
        if has_local_scaling(self.model.blueprint):
            write_atomically(self._get_profile_path(subnode), profile.SerializeToString())

    def load_profile(self, subnode: str) -> pb.DataProfile | None:
        """Return the saved profile of `subnode`, or None without per-subnode scaling."""
        if not has_local_scaling(self.model.blueprint):
            return None
        return pb.DataProfile.FromString(self._get_profile_path(subnode).read_bytes())

    def _get_profile_path(self, subnode: str) -> Path:
        return self._weights_file.with_name(f"subnode-{encode_file_name(subnode)}.profile")

    def build_initial_model_message(self, round: int, include_federated_parts: bool) -> FramedMessage:
        """Return the InitialModel message for `round`, with the federated parts only if `include_federated_parts`."""
        if self._is_signalled_by_seed:
            return FramedMessage.from_body(
                pb.InitialModel(blueprint=self.model.blueprint, weights_digest=self._digest), round=round
            )
        if include_federated_parts:
            return FramedMessage.from_body(self.model, self.load_weights(), round)
        headers, payload = self.unfederated_parts
        return FramedMessage.from_body(
            pb.InitialModel(
                blueprint=self.model.blueprint,
                parts=headers,
                aliases=self.model.aliases,
                wrapped_paths=self.model.wrapped_paths,
            ),
            payload,
            round,
        )

    @cached_property
    def _digest(self) -> int:
        return xxhash.xxh3_64_intdigest(self.load_weights())

    @cached_property
    def unfederated_parts(self) -> tuple[list[pb.PartHeader], memoryview]:
        if len(self.federated_parts) == len(self.layout):
            return [], NO_PAYLOAD
        encoded_parts = split_payload(self.model.parts, self.load_weights())
        parts = [encoded for encoded in encoded_parts if encoded[0].part not in FEDERATED_PARTS]
        return [encoded.header for encoded in parts], join_payloads(
            [memoryview(bytes(encoded.data)) for encoded in parts]
        )

    def _count_encoded_bits(self, forms: Iterable[pb.UploadForm]) -> int:
        return 8 * sum(compute_nominal_size(self.layout[form.part], form) for form in forms)


class VariantRegistry(dict[str, Variant]):
    """Variants by id, in order of creation."""

    def __init__(
        self, scenario: Scenario, kept_layers: Sequence[str], directory: Path, stored_ids: Iterable[str]
    ) -> None:
        self.scenario, self._kept_layers, self.directory = scenario, kept_layers, directory
        self.previous_run = PreviousRun(Path(path)) if (path := scenario.model.start_from) else None
        self.architectures = ArchitectureAssigner(scenario)
        self.pending_specs: dict[str, pb.Blueprint] = {}
        """The specs that newcomers in several cells are building concurrently, by subnode id."""
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in stored_ids:
            self[name] = Variant(
                scenario, pb.InitialModel.FromString((directory / f"{name}.model").read_bytes()), directory
            )

    def extract_column_schema(self, profile: pb.DataProfile) -> ColumnSchema:
        """Return the column schema of `profile` under this run's scenario."""
        return extract_column_schema(profile, self.scenario)

    def choose_model_spec(self, subnode_id: str, profile: pb.DataProfile) -> pb.Blueprint:
        """Return the spec for the newcomer `subnode_id` with `profile`."""
        return self.architectures.specialize_spec(self._choose_column_spec(profile), subnode_id, profile.capability)

    def _choose_column_spec(self, profile: pb.DataProfile) -> pb.Blueprint:
        """Return the first spec with the columns and all classes of a newcomer's `profile`, or else a new one."""
        columns, specs = self.extract_column_schema(profile), self._list_specs()
        for spec_columns, spec in specs:
            if spec_columns == columns and set(profile.classes) <= set(spec.classes):
                return spec
        if columns != specs[0][0] and self.scenario.model.alignment == "none":
            raise JoinRejectedError(describe_column_mismatch(columns, specs[0][0]))
        if len(specs) >= MAX_VARIANTS:
            raise JoinRejectedError(f"the run already has models of {MAX_VARIANTS} different sizes")
        return self.build_model_spec([profile])

    def store_variant(self, registration: FramedMessage[pb.VariantRegistration]) -> None:
        """Add the variant in `registration` and store its weights, unless it is registered."""
        if registration.body.variant not in self:
            variant = Variant(self.scenario, registration.body.model, self.directory)
            variant.save_weights(registration.payload)
            self[variant.id] = variant
            self.pending_specs = {
                subnode: spec for subnode, spec in self.pending_specs.items() if spec != variant.model.blueprint
            }

    def _list_specs(self) -> list[tuple[ColumnSchema, pb.Blueprint]]:
        specs = [(variant.columns, variant.model.blueprint) for variant in self.values()]
        return specs + [(extract_column_schema(spec, self.scenario), spec) for spec in self.pending_specs.values()]

    def build_model_spec(
        self, profiles: Sequence[pb.DataProfile], other_profiles: Sequence[pb.DataProfile] = ()
    ) -> pb.Blueprint:
        """Return the model specification for `profiles`, which have equal columns.

        Class indices also cover `other_profiles`, and are equal in all variants so that outputs align.
        """
        scenario, first_profile, model = self.scenario, profiles[0], self.scenario.model
        classes = self._merge_classes([*profiles, *other_profiles])
        required_classes = self._collect_class_names(profiles)
        classes = classes[
            : 1 + max((index for index, name in enumerate(classes) if name in required_classes), default=-1)
        ]
        features, targets = self._resolve_scaling(profiles, self.extract_column_schema(first_profile))
        input_shape = (
            [*first_profile.input_shape[:-1], len(features.names)] if features.names else first_profile.input_shape
        )
        if (structure := model.structure) == "periodic" and model.frequencies is None:
            model = model.model_copy(
                update={"frequencies": self._resolve_frequencies(profiles, math.prod(input_shape))}
            )
        sizes = model.model_dump_json(include=set(StructureParameters.model_fields), exclude_none=True)
        if structure in PRESET_STRUCTURES and model.signalling == "structure":
            structure, preset_sizes = PRESET_STRUCTURES[structure]
            sizes = StructureParameters(**preset_sizes).model_dump_json(exclude_none=True)
        elif model.signalling != "structure":
            structure = find_well_known_structure(scenario) or structure
        model_spec = pb.Blueprint(
            structure=structure,
            parameters_json="" if structure in PRESET_STRUCTURES else sizes,
            seed=scenario.seed,
            task=scenario.data.task,
            input_shape=input_shape,
            outputs=len(classes) or first_profile.outputs,
            features=features,
            targets=targets,
            classes=classes,
            discrete_actions=first_profile.discrete_actions,
            individualized_layers=model.individualized_layers,
            kept_layers=self._kept_layers,
            keep_buffers=model.buffers == "local",
            last_by_use=not is_built_in_structure(structure),
            form=first_profile.form if first_profile.HasField("form") else None,
        )
        if self.previous_run and not self:
            self.previous_run.copy_scaling_to(model_spec)
        elif scenario.data.scaling_from and not self:
            inherit_scaling_and_classes(model_spec, Path(scenario.data.scaling_from))
        return model_spec

    def _resolve_frequencies(self, profiles: Sequence[pb.DataProfile], input_count: int) -> int:
        """Return the frequency count of the existing variants or the previous run, or else choose it for `profiles`."""
        specs = [spec for _, spec in self._list_specs()]
        specs += [read_model_spec(self.previous_run.reference_model_path)] if self.previous_run else []
        if specs:
            return StructureParameters.model_validate_json(specs[0].parameters_json or "{}").frequencies or 0
        row_counts = None if self.scenario.privacy.epsilon else [profile.training_rows for profile in profiles]
        return choose_frequency_count(input_count, row_counts)

    def _merge_classes(self, profiles: Sequence[pb.DataProfile]) -> list[str]:
        existing_classes = list(max((spec.classes for _, spec in self._list_specs()), key=len, default=[]))
        new_classes = self._collect_class_names(profiles) - set(existing_classes)
        return existing_classes + sorted(new_classes, key=compute_natural_sort_key)

    def _collect_class_names(self, profiles: Sequence[pb.DataProfile]) -> set[str]:
        """Return the class names in `profiles`. Test-only classes count only for a custom module's fixed outputs."""
        is_custom = not is_built_in_structure(self.scenario.model.structure)
        return {
            name for profile in profiles for name in (*profile.classes, *(profile.test_classes if is_custom else ()))
        }

    def _resolve_scaling(
        self, profiles: Sequence[pb.DataProfile], columns: ColumnSchema
    ) -> tuple[pb.Scaling, pb.Scaling]:
        for spec_columns, spec in self._list_specs():
            if spec_columns == columns:
                return spec.features, spec.targets
        return compute_scalings(profiles, columns.outputs, self.scenario.data)


def find_well_known_structure(scenario: Scenario) -> str | None:
    """Return the name of the well-known structure that equals the model settings of `scenario`, or None."""
    sizes = StructureParameters(**scenario.model.model_dump(include=set(StructureParameters.model_fields)))
    for name, (structure, preset_sizes) in PRESET_STRUCTURES.items():
        if (structure, StructureParameters(**preset_sizes)) == (scenario.model.structure, sizes):
            return name
    return None
