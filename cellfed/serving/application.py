"""The HTTP endpoints of the Open Inference Protocol (KServe v2), with its binary tensor extension."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import version as get_package_version

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from cellfed.serving.inference import compute_outputs, describe_model
from cellfed.serving.repository import (
    DEFAULT_NAME,
    LoadedModel,
    ModelNotFoundError,
    ModelNotReadyError,
    ModelRepository,
)
from cellfed.serving.tensors import encode_response, parse_request
from cellfed_core.errors import CellfedError, describe_error, escape_unprintable
from cellfed_core.transport.addresses import is_loopback

MAX_REQUEST_BYTES = 16 << 20
BODY_TIMEOUT_S = 30.0
HEADER_LENGTH = "inference-header-content-length"
Handler = Callable[[Request], Awaitable[Response]]


class RequestRefusedError(CellfedError):
    """A request that is refused with the HTTP `status`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class InferenceApi:
    """Answers from `repository`. Requests run one at a time, on the event loop, each with one version of a model."""

    def __init__(self, repository: ModelRepository, token: str) -> None:
        """Every request must carry `token`, unless it is empty; then the Host header must be a loopback name."""
        self._repository, self._authorization = repository, f"Bearer {token}".encode() if token else b""

    def build_application(self) -> ASGIApp:
        """Return the ASGI application."""
        routes = [
            self._build_route(method, f"/v2/models/{{name:path}}{version}{suffix}", handler)
            for method, suffix, handler in (
                ("POST", "/infer", self._infer),
                ("GET", "/ready", self._check_model),
                ("GET", "", self._describe_model),
            )
            for version in ("/versions/{version}", "")
        ]
        routes += [
            self._build_route("GET", "/v2", self._describe_server),
            self._build_route("GET", "/v2/health/live", self._check_liveness),
            self._build_route("GET", "/v2/health/ready", self._check_readiness),
            self._build_route("POST", "/v2/repository/index", self._list_models),
        ]

        async def refuse_path(scope: Scope, receive: Receive, send: Send) -> None:
            await _build_json({"error": "no such endpoint; see /v2/models/NAME/infer"}, 404)(scope, receive, send)

        return Router(routes, redirect_slashes=False, default=refuse_path)

    def _build_route(self, method: str, path: str, handler: Handler) -> Route:
        async def handle_request(request: Request) -> Response:
            try:
                self._authorize(request)
                return await handler(request)
            except Exception as error:  # A custom module may raise anything on an input of the wrong form.
                statuses: dict[type, int] = {ModelNotFoundError: 404, ModelNotReadyError: 503}
                status = error.status if isinstance(error, RequestRefusedError) else statuses.get(type(error), 400)
                response = _build_json({"error": escape_unprintable(describe_error(error))}, status)
                if status == 401:
                    response.headers["www-authenticate"] = "Bearer"
                return response

        return Route(path, handle_request, methods=[method])

    def _authorize(self, request: Request) -> None:
        if self._authorization:
            if not hmac.compare_digest(request.headers.get("authorization", "").encode(), self._authorization):
                raise RequestRefusedError(401, "the request needs the header `Authorization: Bearer TOKEN`")
        elif not _is_loopback_host(request.headers.get("host", "localhost")):  # prevents DNS rebinding
            raise RequestRefusedError(403, "without a token, the Host header must be a loopback address")

    async def _infer(self, request: Request) -> Response:
        document, inputs = parse_request(await _read_body(request), request.headers.get(HEADER_LENGTH))
        loaded = self._get_model(request)
        header = {"model_name": loaded.name, "model_version": str(loaded.version)}
        header |= {"id": document["id"]} if "id" in document else {}
        body, header_length = encode_response(header, compute_outputs(loaded.model, document, inputs))
        if header_length is None:
            return Response(body, media_type="application/json")
        return Response(body, headers={HEADER_LENGTH: str(header_length)}, media_type="application/octet-stream")

    async def _check_model(self, request: Request) -> Response:
        return _build_json({"name": self._get_model(request).name, "ready": True})

    async def _describe_model(self, request: Request) -> Response:
        loaded = self._get_model(request)
        versions = list(map(str, self._repository.source.list_versions(loaded.name)))
        metadata = {"name": loaded.name, "versions": versions, "platform": "cellfed"}
        return _build_json(metadata | describe_model(loaded.model))

    async def _describe_server(self, _: Request) -> Response:
        version = get_package_version("cellfed")
        return _build_json({"name": "cellfed", "version": version, "extensions": ["binary_tensor_data"]})

    async def _check_liveness(self, _: Request) -> Response:
        return _build_json({"live": True})

    async def _check_readiness(self, _: Request) -> Response:
        """The server is ready if its first model or, for a run without a usable global model, its second one loads."""
        with suppress(CellfedError):
            for name in self._repository.source.list_names()[:2]:
                with suppress(CellfedError):
                    self._repository.get_model(name)
                    return _build_json({"ready": True})
        self._repository.get_model(DEFAULT_NAME)  # raises the cause
        return _build_json({"ready": True})

    async def _list_models(self, _: Request) -> Response:
        source, versions = self._repository.source, {}
        with suppress(CellfedError):
            for name in source.list_names():
                with suppress(CellfedError):
                    versions[name] = source.find_file(name, None).version
        return _build_json([{"name": name, "version": str(versions[name]), "state": "READY"} for name in versions])

    def _get_model(self, request: Request) -> LoadedModel:
        name, version = request.path_params["name"], request.path_params.get("version")
        if version is not None and not (version.isdecimal() and len(version) < 10):
            raise ModelNotFoundError(f"a version is a number, not {version[:32]!r}")
        return self._repository.get_model(name, None if version is None else int(version))


@lru_cache(maxsize=8)
def _is_loopback_host(host: str) -> bool:
    return is_loopback(host) or is_loopback(host.rpartition(":")[0])


async def _read_body(request: Request) -> bytes:
    size_error = f"a request is limited to {MAX_REQUEST_BYTES >> 20} MiB; send fewer rows at a time"
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise RequestRefusedError(413, size_error)
    if request.headers.get("content-encoding", "identity") != "identity":
        raise RequestRefusedError(415, "a compressed request is not supported")
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_REQUEST_BYTES:
                    raise RequestRefusedError(413, size_error)
    except (TimeoutError, ClientDisconnect):
        raise RequestRefusedError(408, f"the request's body did not arrive within {BODY_TIMEOUT_S:g} s") from None
    return bytes(body)


def _build_json(document: object, status: int = 200) -> Response:
    return Response(orjson.dumps(document), status, media_type="application/json")
