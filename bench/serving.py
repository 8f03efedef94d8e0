"""Compares a one-row request to `cellfed serve` with a bare Starlette handler around the same module."""

import http.client
import multiprocessing
import socket
import statistics
import tempfile
import time
from pathlib import Path

import orjson
import psutil
import torch
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import cellfed
from cellfed.serving.server import open_listener, run_server
from cellfed.serving.sources import RunSource

PATH = "/v2/models/global/infer"
REQUEST_COUNT = 2000


def run_bare_server(module: torch.nn.Module, listener: socket.socket) -> None:
    async def infer(request):
        (tensor,) = (await request.json())["inputs"]
        with torch.no_grad():
            outputs = module(torch.tensor(tensor["data"]).reshape(tensor["shape"]))
        return JSONResponse({"outputs": [{"data": outputs.ravel().tolist()}]})

    application = Starlette(routes=[Route(PATH, infer, methods=["POST"])])
    uvicorn.Server(uvicorn.Config(application, log_level="warning")).run([listener])


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory:
        settings = {"rounds": 2, "federation.subnodes": 2, "federation.method": "fedavg"}
        model = cellfed.simulate("positioning", set=settings, out=(run := Path(directory) / "run")).model()
        shape = [1, *model.model_spec.input_shape]
        body = orjson.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": shape, "data": [-70.0] * shape[1]}]})
        (listener, credentials), (bare_listener, _) = (open_listener("127.0.0.1:0", None) for _ in range(2))
        fork = multiprocessing.get_context("fork").Process
        servers = {
            "cellfed": (fork(target=run_server, args=(RunSource(run), listener, credentials), daemon=True), listener),
            "bare": (fork(target=run_bare_server, args=(model.module, bare_listener), daemon=True), bare_listener),
        }
        for name, (process, server_socket) in servers.items():
            process.start()
            connection, durations = http.client.HTTPConnection(*server_socket.getsockname()), []
            for index in range(REQUEST_COUNT + 100):
                if index == 100:
                    durations, cpu_s = [], sum(psutil.Process(process.pid).cpu_times()[:2])
                start_time = time.perf_counter()
                connection.request("POST", PATH, body)
                assert b"outputs" in connection.getresponse().read()
                durations.append(time.perf_counter() - start_time)
            cpu_us = (sum(psutil.Process(process.pid).cpu_times()[:2]) - cpu_s) / REQUEST_COUNT * 1e6
            print(f"{name}: median {statistics.median(durations) * 1e6:.0f} us, server CPU {cpu_us:.0f} us a request")
            process.kill()


if __name__ == "__main__":
    main()
