"""A local package index whose only package is an empty torch, with a version that no other index has."""

import re
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from tests.paths import ROOT

PINNED_VERSION = re.search("^torch==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
VERSION = f"{PINNED_VERSION}+local"


@contextmanager
def serve_torch_index(directory):
    (directory / "torch").mkdir()
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {VERSION}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(directory / f"torch/torch-{VERSION}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(f"torch-{VERSION}.dist-info/{name}", text)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
