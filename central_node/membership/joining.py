"""Join steps shared by initial subnodes, newcomers and reconnecting members."""

import asyncio
import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

from cellfed_core.config import Scenario
from cellfed_core.coordination.manager_client import ManagerClient, ManagerRefusalError
from cellfed_core.coordination.member import Member
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.variants.profiles import (
    validate_profile,
    validate_samples_per_round,
)
from cellfed_core.coordination.variants.registry import Variant, VariantRegistry
from cellfed_core.errors import CellfedError, JoinRejectedError
from cellfed_core.models.tasks import tasks
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage
from cellfed_core.protocol.model_specs import compute_variant_id
from cellfed_core.protocol.resources import plan_resources
from cellfed_core.protocol.version import PROTOCOL_VERSION
from cellfed_core.radio.emulator import RadioEmulator
from central_node.link.publisher import Publisher
from central_node.link.session import EMPTY_PROFILE, Session, filter_connected, run_in_batches

MAX_FLOPS_PER_SAMPLE = 10**14


@dataclass
class JoinProcedures:
    """Configures a subnode's resources, selects its model variant and sends the initial model."""

    run_id: str
    scenario: Scenario
    variants: VariantRegistry
    manager: ManagerClient
    publisher: Publisher
    radio: RadioEmulator
    progress: Progress
    subnodes_personalize_models: bool = False
    """True if the method's subnode component produces the served model."""

    def __post_init__(self) -> None:
        self._build_lock = asyncio.Lock()
        self.central_node_addresses: dict[int, str] = {}
        """The central nodes' addresses by cell, if there is more than one central node."""

    def assign_cell_and_group(self, session: Session, request: pb.JoinRequest) -> None:
        """Assign a cell and a group number to `session`. `request` supplies the capability if there is no radio."""
        network, federation = self.radio.network, self.scenario.federation
        self.assign_cell(session)
        if federation.groups == "capability":
            speed = network.get_compute_speed(session.id) if network else request.capability
            session.member.group = 1 + bisect.bisect_right(sorted(federation.capability_bounds), speed)

    def assign_cell(self, session: Session) -> None:
        """Assign `session` to its serving cell, and update its link conditions."""
        member, network = session.member, self.radio.network
        try:
            member.cell = session.radio_link.cell = network.get_serving_cell(member.id) if network else member.cell
            self.radio.update_link_conditions([session.radio_link])
        except CellfedError as error:  # The subnode is missing from a table of rates or positions.
            raise JoinRejectedError(str(error)) from None
        if self.scenario.federation.groups == "cell":
            member.group = 1 + member.cell

    async def configure_resources(self, session: Session, step: str) -> None:
        """Send the ResourceConfiguration to `session` under `step`, and validate and store the returned DataProfile."""
        member, scenario = session.member, self.scenario
        if scenario.federation.resources_by == "management":
            request = pb.ResourceRequest(subnode=member.id, cell=member.cell)
            session.resources = (await self.manager.send_request(request, step, pb.ResourcePlan)).resources
        else:
            is_split = bool(scenario.model.individualized_layers)
            session.resources = plan_resources(self.run_id, member.id, member.cell, is_split)
        configuration = pb.ResourceConfiguration(
            run=self.run_id,
            subnode=member.id,
            cell=member.cell,
            resources=session.resources,
            redis_url=await self.publisher.grant_listener_url(self.run_id, member.id),
            settings_json=scenario.dump_subnode_settings(),
            surroundings=member.surroundings,
            state_round=member.get_state_round(is_buffered=scenario.federation.timing == "buffered"),
            previous_run=previous_run.get_run_of_uncollected_model(member.id)
            if (previous_run := self.variants.previous_run)
            else "",
            protocol_version=PROTOCOL_VERSION,
            central_nodes=[address for _, address in sorted(self.central_node_addresses.items())],
        )
        profile = session.profile = (
            await session.send_request(configuration, step, self.progress.round, pb.DataProfile)
        ).body
        validate_profile(
            profile, scenario.limits.rows, tasks[scenario.data.task].labels, bool(scenario.privacy.active_setting)
        )
        validate_samples_per_round(scenario.training, session.cap_row_count(profile.training_rows))
        member.training_rows = profile.training_rows = session.cap_row_count(profile.training_rows)
        member.validation_rows, member.test_rows = profile.validation_rows, profile.test_rows
        if (network := self.radio.network) and self.variants.architectures.is_per_subnode:
            profile.capability = network.get_compute_speed(member.id)
        elif not 0 <= profile.capability < math.inf:
            profile.capability = 0
        if scenario.attack.is_attacker(member.id):  # An attacker is never measured, so no result counts it.
            member.test_rows = 0

    async def choose_variant(self, session: Session) -> None:
        """Assign a variant that matches the columns and classes of `session`, building one if none exists."""
        async with self._build_lock:
            model_spec = await self.choose_model_spec(session)
            variant = self.variants.get(compute_variant_id(model_spec))
            session.member.variant = (variant or await self.build_variant(session, model_spec, "S1102")).id

    async def choose_model_spec(self, session: Session) -> pb.Blueprint:
        """Return the model spec for the newcomer on `session`."""
        return self.variants.choose_model_spec(session.id, session.profile)

    def save_profile(self, session: Session, variant: Variant) -> None:
        """Save the profile of `session`, for its model file of `variant`."""
        variant.save_profile(session.id, session.profile)

    async def build_variant(self, session: Session, model_spec: pb.Blueprint, step: str) -> Variant:
        """Have `session` build the seeded model for `model_spec`, and register it. The central node has no torch."""
        session.link.limit_payload(self.scenario.limits.payload_bytes)
        build_response = await session.send_request(
            pb.BuildRequest(blueprint=model_spec), step, self.progress.round, pb.InitialModel
        )
        model = pb.InitialModel(
            blueprint=model_spec,
            parts=build_response.body.parts,
            aliases=build_response.body.aliases,
            wrapped_paths=build_response.body.wrapped_paths,
            has_given_weights=build_response.body.has_given_weights,
            flops_per_sample=min(build_response.body.flops_per_sample, MAX_FLOPS_PER_SAMPLE),
        )
        variant = Variant(self.scenario, model, self.variants.directory)
        weights, previous_run = build_response.payload, self.variants.previous_run
        if previous_run and not self.variants:
            weights = previous_run.load_initial_weights(model, weights)
        try:
            await self.register_variant(variant, weights, step)
        except ManagerRefusalError as refusal:
            raise JoinRejectedError(str(refusal)) from None
        variant.save_weights(weights)
        return self.variants.setdefault(variant.id, variant)

    async def register_variant(self, variant: Variant, weights: memoryview, step: str) -> None:
        """Register `variant` and its initial `weights` with the management node, traced under `step`."""
        registration = pb.VariantRegistration(variant=variant.id, model=variant.model)
        await self.manager.send_request(registration, step, pb.ManagerReady, weights)

    async def send_group_numbers(self, sessions: Sequence[Session], step: str) -> None:
        """Broadcast the group numbers and wait until all `sessions` subscribe, so that none misses a multicast."""
        await self.publisher.broadcast_group_numbers(filter_connected(sessions), step, self.progress.round)
        await run_in_batches(sessions, lambda session: self.confirm_delivery(session, step))

    async def multicast_initial_model(self, sessions: Sequence[Session], include_federated_parts: bool) -> None:
        """S501: multicast the initial model to `sessions`, which share a variant. Their next message announces it."""
        variant = self._reset_sessions_for_model(sessions, include_federated_parts)
        await self.publisher.multicast_message(
            sessions, variant.build_initial_model_message(self.progress.round, include_federated_parts), "S501"
        )

    def queue_initial_model(self, session: Session, step: str, include_federated_parts: bool) -> None:
        """Queue the initial model for `session`. Unless `include_federated_parts`, prefer its prior run's weights."""
        variant, round = self._reset_sessions_for_model([session], include_federated_parts), self.progress.round
        if not include_federated_parts and (weights := self.load_previous_weights(session.member)):
            personalized_model = pb.InitialModel(
                blueprint=variant.model.blueprint, parts=variant.model.parts, is_own=True
            )
            session.enqueue_message(FramedMessage.from_body(personalized_model, weights, round), step)
        else:
            session.enqueue_message(variant.build_initial_model_message(round, include_federated_parts), step)

    def load_previous_weights(self, member: Member) -> memoryview | None:
        """Return the weights of `member` from `model.start_from`, if it retains weights and has not uploaded yet."""
        variant, previous_run = self.variants[member.variant], self.variants.previous_run
        keeps_weights = self.subnodes_personalize_models or pb.PART_KEPT in variant.layout
        if previous_run and keeps_weights and not member.last_upload_round:
            return previous_run.load_subnode_weights(member.id, variant.model)
        return None

    async def send_structure(self, session: Session, step: str) -> None:
        """Send `session` the initial model without its federated parts, which follow in the next delivery."""
        self.queue_initial_model(session, step, include_federated_parts=False)
        await self.confirm_delivery(session, step)

    async def confirm_delivery(self, session: Session, step: str) -> None:
        """Wait until `session` has processed all queued and announced messages."""
        await session.send_request(pb.Listen(), step, self.progress.round, pb.Ready)

    def _reset_sessions_for_model(self, sessions: Sequence[Session], include_federated_parts: bool) -> Variant:
        variant = self.variants[sessions[0].member.variant]
        for session in sessions:
            session.link.limit_payload(variant.max_upload_bytes)
            if session.profile.training_rows:
                self.save_profile(session, variant)
            session.profile, session.knows_test_period, session.delivered_versions = EMPTY_PROFILE, False, {}
            session.model_cache_change = pb.HOLDING_INITIAL_MODEL if include_federated_parts else pb.HOLDING_NOTHING
        return variant
