"""A small live run, and HTTP clients for its model servers."""

import http.client
import json
import threading
from contextlib import contextmanager

import numpy as np
import uvicorn

from cellfed.serving.application import InferenceApi
from cellfed.serving.repository import ModelRepository
from cellfed.serving.server import open_listener


def write_table(path, subnodes=("a", "b", "c")):
    """Write rows whose target is 1000 + 50 x + 20 where `band` is high, and return `path`."""
    generator, lines = np.random.default_rng(0), ["site,x,z,band,y"]
    for subnode in subnodes:
        for x, z, band in zip(*generator.normal(size=(2, 80)), generator.choice(["low", "high"], 80), strict=True):
            lines.append(f"{subnode},{x:.3f},{z:.3f},{band},{1000 + 50 * x + 20 * (band == 'high'):.3f}")
    path.write_text("\n".join(lines) + "\n")
    return path


def write_scenario(directory, extra=""):
    table = write_table(directory / "rows.csv")
    (path := directory / "scenario.toml").write_text(
        f'rounds = 4\n[data]\npath = "{table.as_posix()}"\ntask = "regression"\ntargets = ["y"]\nsubnode_by = "site"\n'
        f'features = ["x", "z", "band"]\nsplit = "random"\n[training]\niterations = 2\nschedule = "constant"\n{extra}'
    )
    return path


def send_request(port, path, document=None, headers=None, connection=None):
    """Return the status and the JSON body of a GET or, with `document`, a POST."""
    connection = connection or http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    body = document if document is None or isinstance(document, bytes) else json.dumps(document)
    connection.request("GET" if body is None else "POST", path, body, headers or {})
    response = connection.getresponse()
    result = response.status, json.loads(response.read())
    connection.close()
    return result


def build_request(rows):
    return {"inputs": [{"name": "features", "datatype": "FP64", "shape": rows.shape, "data": rows.tolist()}]}


@contextmanager
def serve_in_thread(source, address="127.0.0.1:0", credentials_directory=None):
    listener, credentials = open_listener(address, credentials_directory)
    application, directory = InferenceApi(ModelRepository(source), credentials.token), credentials.directory
    tls = (
        {"ssl_certfile": directory / "certificate.pem", "ssl_keyfile": directory / "private_key.pem"}
        if directory
        else {}
    )
    server = uvicorn.Server(uvicorn.Config(application.build_application(), lifespan="off", log_level="error", **tls))
    (thread := threading.Thread(target=server.run, args=([listener],))).start()
    try:
        yield listener.getsockname()[1]
    finally:
        server.should_exit = True
        thread.join()
