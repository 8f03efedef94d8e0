"""The web server of `cellfed view`. It only reads the run directory, so a viewer cannot delay a round."""

import mimetypes
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import orjson
import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import QueryParams
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from cellfed.studies.study_directory import is_study_directory, is_study_running
from cellfed.traces.filters import Filter
from cellfed.viewer import STATIC_DIRECTORY
from cellfed.viewer.catalog import RunCatalog
from cellfed.viewer.learning import Document
from cellfed.viewer.listing import build_listing_row
from cellfed.viewer.run_view import RunView
from cellfed.viewer.view_cache import RunViewCache
from cellfed_core.errors import CellfedError, escape_unprintable

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
WILDCARD_ADDRESSES = ("0.0.0.0", "::", "")
TRACE_READ_BUDGET_S = 0.5
HEADERS = [
    ("Content-Security-Policy", "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-cache"),
]


class ViewerApi:
    """The JSON endpoints. The query parameter `run` selects a run or study, by default the first in `catalog`."""

    def __init__(self, catalog: RunCatalog) -> None:
        self._catalog = catalog
        self._views = RunViewCache()
        self._lock = threading.Lock()

    def build_route(self, name: str, handler: Callable[[QueryParams], Document]) -> Route:
        """Return the route /api/`name`, which calls `handler` under a lock and reports errors with status 400."""

        def handle_request(request: Request) -> Response:
            try:
                with self._lock:
                    document, status = handler(request.query_params), 200
            except (CellfedError, OSError) as error:
                document, status = {"error": escape_unprintable(str(error))}, 400
            return Response(orjson.dumps(document), status, media_type="application/json")

        return Route(f"/api/{name}", handle_request)

    def get_overview(self, query: QueryParams) -> Document:
        """Return the catalog metadata and the overview of the run or study in `query`."""
        key, path = self._catalog.find_entry(query.get("run"))
        entries, study = self._catalog.list_entries(), key.partition("/")[0]
        catalog_fields = {
            "key": key,
            "study": study if is_study_directory(entries[study]) else None,
            "first": next(iter(entries)),
            "second": self._catalog.second_run_key,
            "entries": len(entries),
            "is_watching": self._catalog.is_watching,
        }
        if not is_study_directory(path):
            return catalog_fields | self._get_refreshed_view(query).build_overview()
        # Entries are added to `path` and `runs/` as runs finish, and the progress log grows as they fail.
        modified_times = [file.stat().st_mtime_ns for file in (path, *path.glob("runs"), *path.glob("*.jsonl"))]
        revision = f"{max(modified_times)} {is_study_running(path)}"
        return catalog_fields | {"identity": key, "name": key, "state": "study", "end": revision}

    def get_lines(self, query: QueryParams) -> Document:
        """Return the page of trace records that match the filter in `query`."""
        get_values = query.getlist
        view = self._get_refreshed_view(query)
        before = _parse_integer_parameter(query, "before")
        trace_filter = Filter.parse_options(
            get_values("node"),
            query.get("round"),
            get_values("message"),
            get_values("mode"),
            get_values("step"),
            "radio" in query,
        )
        if before is None:
            return view.read_page_after(trace_filter, _parse_integer_parameter(query, "after") or 0)
        return view.read_page_before(trace_filter, before)

    def get_round(self, query: QueryParams) -> Document:
        """Return the timeline of round `n` in `query`."""
        return self._get_refreshed_view(query).build_round_document(_parse_integer_parameter(query, "n"))

    def get_learning(self, query: QueryParams) -> Document:
        """Return the learning charts for the `metric` and `subnode` in `query`."""
        return self._get_refreshed_view(query).build_learning_document(
            _parse_integer_parameter(query, "n"), query.get("subnode"), query.get("metric"), TRACE_READ_BUDGET_S
        )

    def get_map(self, query: QueryParams) -> Document:
        """Return the cell map of round `n` in `query`."""
        return self._get_refreshed_view(query).build_map_document(
            _parse_integer_parameter(query, "n"), query.get("subnode"), TRACE_READ_BUDGET_S
        )

    def get_explanation(self, query: QueryParams) -> Document:
        """Return the explanation for the `subnode` and round `n` in `query`."""
        round_number = _parse_integer_parameter(query, "n")
        return self._get_refreshed_view(query).build_explanation(query.get("subnode", ""), round_number)

    def get_runs(self, _: QueryParams) -> Document:
        """Return the catalog's entries with their states and results, and all run keys."""
        entry_documents = [build_listing_row(key, path) for key, path in self._catalog.list_entries().items()]
        return {"entries": entry_documents, "runs": list(self._catalog.list_runs())}

    def get_study(self, query: QueryParams) -> Document:
        """Return the comparison for the study in `query`."""
        from cellfed.viewer.comparison import build_study_document  # imported lazily: only comparisons need it

        key, path = self._catalog.find_entry(query.get("run", "").partition("/")[0])
        return build_study_document(path, self._catalog.list_study_runs(key))

    def get_pair(self, query: QueryParams) -> Document:
        """Return the comparison of the runs `run` and `other` in `query`."""
        from cellfed.viewer.comparison import build_pair_document

        return build_pair_document([self._find_run(query.get(key)) for key in ("run", "other")])

    def _get_refreshed_view(self, query: QueryParams) -> RunView:
        view = self._views.get_view(self._find_run(query.get("run"))[1])
        view.refresh_from_disk()
        return view

    def _find_run(self, key: str | None) -> tuple[str, Path]:
        key, path = self._catalog.find_entry(key)
        if is_study_directory(path):
            raise CellfedError(f"{key} is a study; pick one of its runs")
        return key, path


def _parse_integer_parameter(query: QueryParams, key: str) -> int | None:
    text = query.get(key, "")
    if text and not (text.isdecimal() and len(text) < 19):
        raise CellfedError(f"{key} must be an integer; got {text!r:.40}")
    return int(text) if text else None


def build_application(catalog: RunCatalog, host_names: Sequence[str]) -> Starlette:
    """Return the ASGI app for `catalog`. To prevent DNS rebinding, it accepts only loopback names and `host_names`."""
    for suffix, media_type in ((".js", "text/javascript"), (".css", "text/css"), (".svg", "image/svg+xml")):
        mimetypes.add_type(media_type, suffix)  # the Windows registry often has wrong types, which browsers reject
    api = ViewerApi(catalog)
    handlers = {
        "overview": api.get_overview,
        "lines": api.get_lines,
        "round": api.get_round,
        "learning": api.get_learning,
        "map": api.get_map,
        "explain": api.get_explanation,
        "runs": api.get_runs,
        "study": api.get_study,
        "pair": api.get_pair,
    }
    routes = [
        Route("/healthz", PlainTextResponse("ok"), methods=["GET"]),
        *(api.build_route(name, handler) for name, handler in handlers.items()),
        Mount("/", StaticFiles(directory=STATIC_DIRECTORY, html=True)),
    ]
    allowed_hosts = [*LOOPBACK_NAMES, *host_names]
    host_middleware = Middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts, www_redirect=False)
    return Starlette(routes=routes, middleware=[host_middleware])


def serve_viewer(catalog: RunCatalog, host: str, port: int, host_names: Sequence[str]) -> None:
    """Serve `catalog` on `host` and `port` until interrupted, also accepting the Host headers in `host_names`."""
    if any("*" in name for name in host_names):
        raise CellfedError("--allow-host takes a full host name, without wildcards")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise CellfedError(f"cannot listen on {host}:{port} ({error.strerror}); try another --host or --port") from None
    name = "localhost" if host in WILDCARD_ADDRESSES else f"[{host}]" if ":" in host else host
    message = escape_unprintable(f"Showing {catalog} at http://{name}:{listener.getsockname()[1]}/")
    print(message, file=sys.stderr, flush=True)
    app = build_application(catalog, [name, *host_names])
    config = uvicorn.Config(app, log_level="warning", headers=HEADERS, ws="none", timeout_graceful_shutdown=1)
    with suppress(KeyboardInterrupt):  # Ctrl-C is the normal shutdown
        uvicorn.Server(config).run([listener])
