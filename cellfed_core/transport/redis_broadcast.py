"""Broadcast and multicast over Redis pub/sub. Failures are not raised, since they only cause unicast repairs."""

import asyncio
import hashlib
import logging
import secrets
import ssl
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from redis.asyncio import Connection
from redis.exceptions import RedisError

from cellfed_core.errors import CellfedError
from cellfed_core.protocol.framing import FrameAssembler, FramedMessage, ProtocolError
from cellfed_core.security.keys import REDIS_NAME, Keys
from cellfed_core.transport.addresses import is_loopback
from cellfed_core.transport.link import BroadcastCache
from cellfed_core.transport.liveness import IDLE_TIMEOUT_S, read_tcp_counters

log = logging.getLogger("cellfed")

TIMEOUT_S = 5.0
RETRY_INTERVAL_S = 1.0
# Stock Redis drops a subscriber with 32 MB queued, or with 8 MB queued for a minute.
MAX_BACKLOG_BYTES = 4 << 20
_REDIS_ERRORS = (RedisError, OSError, ProtocolError)


class _Connection(Connection):
    tls: ssl.SSLContext | None = None

    def _connection_arguments(self) -> Mapping[str, Any]:
        """Add the TLS context: redis-py's TLS would trust the system's authorities and cannot check a role name."""
        tls_arguments = {"ssl": self.tls, "server_hostname": REDIS_NAME} if self.tls else {}
        return {**super()._connection_arguments(), **tls_arguments}

    def count_data_packets(self) -> int:
        connection = self._writer and self._writer.get_extra_info("socket")
        return read_tcp_counters(connection).data_packets if connection else 0


def _create_connection(url: str, authority: str, password: str | None = None) -> Any:
    parts = urlsplit(url)
    tls = parts.scheme == "rediss"
    if not parts.hostname or not (tls or (parts.scheme == "redis" and is_loopback(parts.hostname))):
        raise CellfedError("a Redis address is rediss://HOST:PORT or, on this machine only, redis://127.0.0.1:PORT")
    connection = _Connection(
        host=parts.hostname,
        port=parts.port or 6379,
        username=parts.username or None,
        password=parts.password or password,
        protocol=2,
        socket_connect_timeout=TIMEOUT_S,
        socket_timeout=None,
        socket_read_size=1 << 20,
    )
    if tls:
        connection.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        connection.tls.load_verify_locations(cadata=authority)
    return connection


class _AclUser(NamedTuple):
    password: str
    channels: str


def _format_user_name(run_id: str, subnode_id: str) -> str:
    return f"cellfed-{run_id}-{hashlib.sha256(subnode_id.encode()).hexdigest()[:24]}"


class RedisTransmitter:
    """A `Transmitter` that publishes to Redis and manages one ACL user per subnode."""

    def __init__(self, url: str, keys: Keys) -> None:
        # With the explicit user name "default", a Redis server without a password accepts any password.
        parts = urlsplit(url)
        address = parts.netloc.rpartition("@")[2]
        admin_url = url if parts.password else f"{parts.scheme}://default@{address}"
        self._connection = _create_connection(admin_url, keys["authority"], keys["redis_password"])
        self._scheme, self._address = parts.scheme, address
        self._users: dict[str, _AclUser | None] = {}
        """The ACL user of each subnode, by user name. None marks a revoked user."""
        self._lock = asyncio.Lock()
        self._retry_at = 0.0
        self._unpaced_bytes = 0
        self._stalled_clients: set[bytes] = set()

    async def grant_access(self, run_id: str, subnode_id: str) -> str:
        name = _format_user_name(run_id, subnode_id)
        if (user := self._users.get(name)) is None:
            await self._set_user(name, user := _AclUser(secrets.token_hex(24), f"cellfed:{run_id}:*"))
        return f"{self._scheme}://{name}:{user.password}@{self._address}"

    async def revoke_access(self, run_id: str, subnode_id: str) -> None:
        """Delete the ACL user of `subnode_id`, which also closes its connections."""
        await self._set_user(_format_user_name(run_id, subnode_id), None)

    async def publish_message(self, channel: str, message: FramedMessage) -> bool:
        async with self._lock:
            if not await self.connect_to_redis():
                return False
            try:
                for frame in message.iterate_frames():
                    await self._apply_backpressure(len(frame))
                    await self._execute_command("PUBLISH", channel, frame)
            except _REDIS_ERRORS as error:
                await self._disconnect_after_error(error)
                return False
        return True

    async def connect_to_redis(self) -> bool:
        """Connect if needed, recreate the ACL users that a Redis restart loses, and return whether connected."""
        if not self._connection.is_connected and asyncio.get_running_loop().time() >= self._retry_at:
            try:
                await self._execute_command("PING")
                for name in list(self._users):
                    await self._apply_user_acl(name)
                self._retry_at = 0.0
            except _REDIS_ERRORS as error:
                await self._disconnect_after_error(error)
        return bool(self._connection.is_connected)

    async def close(self) -> None:
        """Delete the ACL users, since Redis may outlive the run, and disconnect."""
        if self._users and self._connection.is_connected and not self._lock.locked():
            with suppress(*_REDIS_ERRORS):
                await self._execute_command("ACL", "DELUSER", *self._users)
        await self._connection.disconnect(nowait=True)

    async def _set_user(self, name: str, user: _AclUser | None) -> None:
        """Store `user` under `name` and apply it. If Redis is unreachable, `connect_to_redis` applies it later."""
        self._users[name] = user
        async with self._lock:
            try:
                if await self.connect_to_redis():
                    await self._apply_user_acl(name)
            except _REDIS_ERRORS as error:
                await self._disconnect_after_error(error)

    async def _apply_user_acl(self, name: str) -> None:
        if (user := self._users[name]) is None:
            await self._execute_command("ACL", "DELUSER", name)
            return
        # Redis 6.2 gives a new user every channel, and rejects a pattern until they are reset.
        rules = ("on", "resetpass", f">{user.password}", "resetchannels", f"&{user.channels}", "+subscribe", "+ping")
        await self._execute_command("ACL", "SETUSER", name, *rules)

    async def _disconnect_after_error(self, error: Exception) -> None:
        if not self._retry_at:
            log.warning("Redis is unreachable, so models are temporarily sent over gRPC: %s", error or "no response")
        self._retry_at = asyncio.get_running_loop().time() + RETRY_INTERVAL_S
        await self._connection.disconnect(nowait=True)

    async def _execute_command(self, *arguments: str | bytes) -> Any:
        async with asyncio.timeout(TIMEOUT_S):
            await self._connection.send_command(*arguments, check_health=False)
            return await self._connection.read_response()

    async def _apply_backpressure(self, size: int) -> None:
        """Count `size` bytes; wait until subscriber backlogs drain. A stalled subscriber is left for Redis to drop."""
        self._unpaced_bytes += size
        if self._unpaced_bytes < MAX_BACKLOG_BYTES:
            return
        self._unpaced_bytes = 0
        now = asyncio.get_running_loop().time
        previous: dict[bytes, int] = {}
        last_progress_at = now()
        while backlogs := await self._fetch_backlogs():
            if backlogs != previous:
                previous, last_progress_at = backlogs, now()
            elif now() - last_progress_at > TIMEOUT_S:
                self._stalled_clients |= backlogs.keys()
            await asyncio.sleep(0.001)

    async def _fetch_backlogs(self) -> dict[bytes, int]:
        lines = (await self._execute_command("CLIENT", "LIST", "TYPE", "pubsub")).splitlines()
        clients = [dict(field.partition(b"=")[::2] for field in line.split()) for line in lines]
        backlogs = {
            client[b"id"]: int(client[b"omem"]) for client in clients if int(client[b"omem"]) > MAX_BACKLOG_BYTES
        }
        self._stalled_clients &= backlogs.keys()
        return {client: backlog for client, backlog in backlogs.items() if client not in self._stalled_clients}


class RedisReceiver:
    """A `Receiver` that subscribes to Redis channels and caches the reassembled messages."""

    # How long a control message may precede its payload before Redis is pinged.
    REORDER_DELAY_S = 0.01

    def __init__(self, authority: str) -> None:
        self._authority = authority
        self._address = ""
        self._urls: dict[str | None, str] = {}
        """URLs by user name. A process's subnodes share one connection, as the first user that Redis still accepts."""
        self._assemblers: dict[bytes, FrameAssembler] = {}
        self._cache = BroadcastCache()
        self._connection: Any = None
        self._listen_task: asyncio.Task[None] | None = None
        self._subscribe_lock = asyncio.Lock()
        self._retry_at = 0.0
        self._pongs: deque[asyncio.Event] = deque()
        self._wait_tasks: dict[int, asyncio.Task[None]] = {}
        self._arrivals: dict[int, asyncio.Event] = {}
        self._frame_count = 0

    async def subscribe_to_channel(self, url: str, channel: str, max_payload_bytes: int) -> None:
        async with self._subscribe_lock:
            if (address := url.rpartition("@")[2]) != self._address:
                await self.close()
                self._address, self._urls, self._assemblers, self._retry_at = address, {}, {}, 0.0
            self._urls[urlsplit(url).username] = url
            if channel.encode() in self._assemblers:
                return
            self._assemblers[channel.encode()] = FrameAssembler(max_payload_bytes)
            await self._send_subscribe()

    async def receive_message(self, digest: int) -> FramedMessage | None:
        if self._cache.get(digest) is None:
            if digest not in self._wait_tasks:
                self._arrivals[digest] = asyncio.Event()
                self._wait_tasks[digest] = asyncio.create_task(self._wait_for_message(digest))
            await self._arrivals[digest].wait()
        return self._cache.get(digest)

    async def close(self) -> None:
        if self._listen_task:
            self._listen_task.cancel()
            await asyncio.wait([self._listen_task])

    async def _wait_for_message(self, digest: int) -> None:
        """Wait for message `digest`. Redis sends a pong after all previous messages, so a pong proves it was missed."""
        try:
            await asyncio.sleep(self.REORDER_DELAY_S)
            async with self._subscribe_lock:
                await (self._send_ping() if self._connection else self._send_subscribe())
        finally:
            self._wait_tasks.pop(digest, None)
            if arrival := self._arrivals.pop(digest, None):
                arrival.set()

    async def _send_subscribe(self) -> None:
        now = asyncio.get_running_loop().time
        if not self._assemblers or now() < self._retry_at:
            return
        user, url = next(iter(self._urls.items()))
        connection = self._connection or _create_connection(url, self._authority)
        try:
            async with asyncio.timeout(TIMEOUT_S):
                await connection.send_command("SUBSCRIBE", *self._assemblers, check_health=False)
        except _REDIS_ERRORS:
            self._urls[user] = self._urls.pop(user)
            self._retry_at = now() + RETRY_INTERVAL_S
            return
        if not self._connection:
            self._connection, self._listen_task = connection, asyncio.create_task(self._read_responses(connection))
        await self._send_ping()

    async def _send_ping(self) -> None:
        self._pongs.append(pong := asyncio.Event())
        with suppress(*_REDIS_ERRORS):
            await self._connection.send_command("PING", check_health=False)
        while not pong.is_set():
            progress = self._get_progress()
            with suppress(TimeoutError):
                async with asyncio.timeout(IDLE_TIMEOUT_S):
                    await pong.wait()
            if not pong.is_set() and progress == self._get_progress():
                await self.close()

    def _get_progress(self) -> tuple[int, int]:
        """Return the frame and packet counts. Packets count too, since one frame can take minutes on a slow link."""
        return self._frame_count, self._connection.count_data_packets() if self._connection else 0

    async def _read_responses(self, connection: Any) -> None:
        try:
            with suppress(*_REDIS_ERRORS):
                while True:
                    kind, *content = await connection.read_response()
                    self._frame_count += 1
                    if kind == b"message":
                        self._handle_frame(*content)
                    elif kind == b"pong":
                        self._pongs.popleft().set()
        finally:
            self._connection = None
            while self._pongs:
                self._pongs.popleft().set()
            await connection.disconnect(nowait=True)

    def _handle_frame(self, channel: bytes, frame: bytes) -> None:
        with suppress(ProtocolError):  # `frame` may belong to a payload that began before the subscription
            if message := self._assemblers[channel].feed_frame(frame):
                self._cache.add(message)
                if arrival := self._arrivals.pop(message.digest, None):
                    arrival.set()
                    self._wait_tasks.pop(message.digest).cancel()
