"""The subnode client: joins the central node, handles its messages, and reconnects if the stream breaks."""

import asyncio
import logging
import secrets
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from cellfed_core.errors import CellfedError, describe_error, escape_unprintable
from cellfed_core.methods.registry import build_method
from cellfed_core.protocol import pb
from cellfed_core.protocol.framing import FramedMessage, ProtocolError
from cellfed_core.protocol.model_types import TYPE_NAMES
from cellfed_core.protocol.version import PROTOCOL_VERSION, describe_protocol_mismatch
from cellfed_core.storage.run_directory import encode_file_name
from cellfed_core.transport.link import Link, LinkClosedError
from subnode.client.connection import Connection
from subnode.client.host import Host, read_settings
from subnode.client.local_round import RoundHandler
from subnode.client.local_state import LocalStateStore
from subnode.client.model_cache import ModelCache, build_initial_model
from subnode.client.uplink import Uploader
from subnode.learners.learner import Learner
from subnode.privacy.disclosure import disclose_profile
from subnode.privacy.final_model import restore_final_model
from subnode.serving.history import ModelHistory

log = logging.getLogger("cellfed")

RECONNECT_DELAY_S = 0.1
# With several central nodes, the next is tried after this timeout. The slow connection attempt continues meanwhile.
CONNECT_TIMEOUT_S = 0.5


class SubnodeRejectedError(CellfedError):
    """The central node rejected the subnode permanently."""


class _RedirectError(Exception):
    """The subnode must reconnect immediately, to `_address` and with `id`."""


class _Configuration(NamedTuple):
    """The retained fields of a ResourceConfiguration, interned so that subnodes share one copy of the settings."""

    run: str = ""
    subnode: str = ""
    surroundings: str = ""
    settings_json: str = ""
    redis_url: str = ""
    multicast_prefix: str = ""
    central_nodes: tuple[str, ...] = ()

    @classmethod
    def from_message(cls, message: pb.ResourceConfiguration) -> "_Configuration":
        """Return the retained fields of `message`."""
        texts = message.run, message.subnode, message.surroundings, message.settings_json, message.redis_url
        run, subnode, surroundings, settings, url = map(sys.intern, texts)
        return cls(
            run, subnode, surroundings, settings, url, message.resources.multicast_prefix, (*message.central_nodes,)
        )


class Subnode:
    """One subnode's client, with its learner, local state and session with the central node."""

    _learner: Learner
    _profile: pb.DataProfile
    _uploader: Uploader

    def __init__(self, host: Host, id: str = "", private_data: Path | None = None) -> None:
        """Without an `id`, the id is read from `private_data`, or else the central node leases the subnode a shard."""
        self.host, self.id, self._private_data = host, id, private_data
        self._leases_shard = not id and private_data is None
        self._credential = secrets.token_bytes(16)
        self._configuration = _Configuration()
        self._round_handler: RoundHandler | None = None
        self._state = LocalStateStore(None)
        self._history: ModelHistory | None = None
        self._surroundings_changed = self._is_configured = False
        self._previous_run = ""
        self._address = ""
        """The address of the central node to connect to; empty for the host's default."""

    async def run(self) -> None:
        """Connect and handle messages until the run completes, reconnecting within the host's timeouts."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + self.host.connect_timeout_s
        failed_attempt_count = 0
        while True:
            try:
                link = await self._open_link()
            except LinkClosedError as error:
                self._advance_address()
                failed_attempt_count += 1
                if clock() >= deadline and failed_attempt_count > len(self.host.fallback_addresses):
                    raise CellfedError(f"cannot reach the central node: {error}") from None
            else:
                try:
                    connection = Connection(link, self.host.receiver)
                    if self.id or not self._private_data:
                        return await self._run_session(connection)
                    if not (subnode_id := await self._read_private_id(self._private_data, connection)):
                        return log.info("the subnode is done: the run is over")
                    self.id = subnode_id
                except _RedirectError:
                    self._is_configured, deadline = False, clock() + self.host.reconnect_timeout_s
                    continue
                except LinkClosedError as error:
                    if self._is_configured:
                        log.info("%s lost its stream (%s), and reconnects", self.id, escape_unprintable(str(error)))
                    else:
                        self._advance_address()
                    self._is_configured = False
                    deadline = clock() + self.host.reconnect_timeout_s
                finally:
                    link.close()
            await asyncio.sleep(RECONNECT_DELAY_S)

    def save_state(self) -> None:
        """Write the subnode's local state to its state directory."""
        self._state.save_pending()
        if self._history:
            self._history.save_pending()

    async def _open_link(self) -> Link:
        connect_to = self.host.connect_to
        has_alternatives = self._configuration.central_nodes or self.host.fallback_addresses
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S if has_alternatives else None):
                return await (connect_to(self._address) if self._address and connect_to else self.host.connect())
        except TimeoutError:
            raise LinkClosedError("no central node responds") from None

    def _advance_address(self) -> None:
        """Switch to the next central node address. Any running central node can redirect the subnode to its cell."""
        addresses = list(dict.fromkeys([*self._configuration.central_nodes, *self.host.fallback_addresses, ""]))
        next_index = (addresses.index(self._address) + 1) % len(addresses) if self._address in addresses else 0
        self._address = addresses[next_index]

    async def _read_private_id(self, path: Path, connection: Connection) -> str:
        """Read the subnode id from `path`. The id column is in the run's settings, requested before joining."""
        from cellfed_core.data.readers.file_partitions import resolve_private_id

        await connection.send(pb.JoinRequest(settings_only=True, protocol_version=PROTOCOL_VERSION))
        response = (await connection.receive_message()).body
        if isinstance(response, pb.Completion):
            return ""
        if not isinstance(response, pb.ResourceConfiguration):
            raise SubnodeRejectedError(
                f"the subnode was rejected: {getattr(response, 'reason', 'it received no settings')}"
            )
        return await self.host.executor.run(
            lambda: resolve_private_id(path, read_settings(response.settings_json).data)
        )

    def _build_join_request(self) -> pb.JoinRequest:
        return pb.JoinRequest(
            subnode=self.id,
            credential=self._credential,
            identity=self.host.identity,
            keeps_versions=True,
            private_data=self._private_data is not None,
            capability=self.host.capability,
            protocol_version=PROTOCOL_VERSION,
        )

    async def _run_session(self, connection: Connection) -> None:
        self._round_handler = None
        await connection.send(self._build_join_request())
        try:
            while not isinstance((message := await connection.receive_message()).body, pb.Completion):
                await self._handle_message(connection, message)
                del message  # release a possibly large model payload
        except (LinkClosedError, SubnodeRejectedError, _RedirectError):
            raise
        except Exception as error:  # report the cause to the central node, which may be waiting for a response
            reason = _format_failure_reason(error)
            with suppress(LinkClosedError, TimeoutError, ProtocolError):
                await connection.send(pb.Refusal(reason=reason))
                async with asyncio.timeout(1):
                    await connection.link.receive_message()
            raise CellfedError(reason) from error
        if not self.host.keeps_state:
            self._state.delete_files()
        log.info("%s is done: %s", self.id or "the subnode", message.body.reason)

    async def _handle_message(self, connection: Connection, message: FramedMessage) -> None:
        body, round_handler = message.body, self._round_handler
        match body:
            case pb.TrainingInstruction() if round_handler:
                await round_handler.handle_instruction(body)
            case pb.FederatedModelDelivery() if round_handler:
                round_handler.models.store_delivery(body, message.payload)
            case pb.TestSignalling() if round_handler:
                await round_handler.handle_test_signalling(body)
            case pb.MonitoringRequest() if round_handler:
                await round_handler.handle_monitoring_request(body)
            case pb.PersonalModelRequest() if round_handler:
                await round_handler.send_final_model()
            case pb.PublicationRequest() if round_handler:
                await round_handler.activation.handle_publication(body, round_handler.build_last_candidate)
            case pb.RollbackCommand() if round_handler:
                await round_handler.activation.handle_rollback(body)
            case pb.GlobalMeasurementRequest() if round_handler:
                state = body.saved_state if body.HasField("saved_state") else None
                await round_handler.measure_global_model(
                    round_handler.models.decode_model(body.parts, message.payload), state
                )
            case pb.ResourceConfiguration():
                await self._apply_configuration(connection, body)
            case pb.GroupNumber() if self.id in body.groups:
                await self._subscribe_channel(f"{self._configuration.multicast_prefix}{body.groups[self.id]}")
            case pb.BuildRequest() if self._configuration.run:
                initial_model = await self.host.executor.run(lambda: build_initial_model(self._learner, body.blueprint))
                await connection.send(*initial_model)
            case pb.InitialModel() if self._configuration.run:
                await self._load_initial_model(connection, body, message.payload)
            case pb.Listen():
                await connection.send(pb.Ready())
            case pb.Admission():
                log.info("%s is admitted as %s", self.id, TYPE_NAMES.get(body.type))
            case pb.Redirection() | pb.HandoverCommand() if self.host.connect_to:
                self.id = body.subnode if isinstance(body, pb.Redirection) else self.id
                if not body.address:
                    raise LinkClosedError("no cell can admit the subnode yet")
                self._address = body.address
                raise _RedirectError
            case pb.Refusal(id_in_use=True) if self._leases_shard and self.id:
                log.info("the lease of %s expired while it was disconnected; it requests another shard", self.id)
                self.id = ""
                raise _RedirectError
            case pb.Refusal():
                raise SubnodeRejectedError(f"{self.id or 'the subnode'} was rejected: {body.reason}")
            case _ if self._configuration.run:
                await self._uploader.handle_signal(connection, body)
            case _:
                raise ProtocolError(f"an unexpected {type(body).__name__}")

    async def _apply_configuration(self, connection: Connection, message: pb.ResourceConfiguration) -> None:
        if mismatch := describe_protocol_mismatch(message.protocol_version, "the central node", "the subnode"):
            raise CellfedError(mismatch)
        old, new = self._configuration, _Configuration.from_message(message)
        self._configuration, self.id, self._previous_run = new, new.subnode, message.previous_run
        if new.central_nodes:
            self.host.on_multiple_cells()
        if (old.run, old.subnode) != (new.run, new.subnode):
            directory = self.host.state_directory
            directory = directory and directory / encode_file_name(f"run-{new.run}") / encode_file_name(
                f"subnode-{self.id}"
            )
            self._state = LocalStateStore(directory, self.host.saves_every_round)
            self._history = self.host.open_history(new.run, self.id, read_settings(new.settings_json))
        if any(
            getattr(old, name) != getattr(new, name) for name in ("run", "subnode", "surroundings", "settings_json")
        ):
            self._surroundings_changed = self._round_handler is not None
            build_method(read_settings(new.settings_json))  # fail before training if the method is not installed

            def load_learner() -> None:
                self._learner = self.host.open_learner(
                    new.settings_json,
                    self.id,
                    new.surroundings,
                    self._private_data,
                    self._state,
                    max(connection.round - 1, 0),
                )
                self._profile = self._learner.build_profile()

            await self.host.executor.run(load_learner)
            self._uploader = Uploader(self.id, read_settings(new.settings_json), self._profile)
        connection.link.limit_payload(read_settings(new.settings_json).limits.payload_bytes)
        await self._subscribe_channel(message.resources.broadcast)
        self._profile.capability = self.host.capability
        self._profile.state_is_lost = message.state_round > 0 and not self._state.has_round(message.state_round)
        self._is_configured = True
        await connection.send(disclose_profile(read_settings(new.settings_json), self._profile))

    async def _subscribe_channel(self, channel: str) -> None:
        if url := self._configuration.redis_url:
            limit = read_settings(self._configuration.settings_json).limits.payload_bytes
            await self.host.receiver.subscribe_to_channel(url, channel, limit)

    async def _load_initial_model(self, connection: Connection, initial: pb.InitialModel, payload: memoryview) -> None:
        models = await self.host.executor.run(
            lambda: ModelCache(self._learner, initial, payload), self._learner.runs_inline
        )
        settings = read_settings(self._configuration.settings_json)
        if self._previous_run:
            path = self.host.get_model_path(self._previous_run, self.id)
            restore_final_model(path, self._previous_run, models, settings)
        assert self._history
        self._round_handler = RoundHandler(
            self.id,
            self.host,
            settings,
            connection,
            self._learner,
            self._profile,
            models,
            self._state,
            self._uploader,
            self._configuration.run,
            self._history,
            self._surroundings_changed,
        )
        self._surroundings_changed = False


def _format_failure_reason(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return f"cannot parse the received {error.title}; do the versions differ?"
    if isinstance(error, ProtocolError):
        return f"cannot process the central node's message: {error}; do the versions differ?"
    return describe_error(error)
