"""A new user's workflow, as a script without a main guard. It fails if any step fails."""

import http.client
import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np

import cellfed
from cellfed_core.storage.run_directory import write_atomically

CELLFED = [sys.executable, "-m", "cellfed"]
# The names span several code pages, and include characters and a device name that Windows forbids in file names.
SITES = ["東京", "Łódź: roof?", "aux"]


def run_command(*arguments):
    return subprocess.run([*CELLFED, *arguments], check=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE).stdout


def fetch_page(address, path):
    connection = http.client.HTTPConnection(address)
    connection.request("GET", path)
    response = connection.getresponse()
    assert response.status == 200
    return response.headers["Content-Type"], response.read()


distances = np.random.default_rng(0).uniform(1, 9, 120)
rows = [f"{SITES[index % 3]},{distance:.3f},{40 + 3 * distance:.3f}" for index, distance in enumerate(distances)]
Path("readings.csv").write_bytes("\r\n".join(["site,distance,loss", *rows]).encode())
run_command("init", "readings.csv", "--target", "loss", "--subnode-by", "site")

result = cellfed.simulate("readings.toml", set={"rounds": 2, "data.scaling": "subnode"}, out="my run")
assert result.summary["subnodes"]["aux"]["model"] == "models/subnode-aux.safetensors"
assert b"\r" not in result.directory.rounds.read_bytes()
assert all(result.model(site).predict(np.ones((1, 1))).shape == (1, 1) for site in SITES)
assert all(site in run_command("status", "my run").decode() for site in SITES)
write_atomically(result.directory.summary, result.directory.summary.read_bytes(), durable=True)
with result.directory.status.open("rb") as reader:
    threading.Timer(0.1, reader.close).start()
    write_atomically(result.directory.status, result.directory.status.read_bytes())

assert b"Finished 2 rounds" in run_command("simulate", "echo", "--set", "rounds=2")
comparison = cellfed.compare("echo", methods=["fedavg", "fedavgm"], seeds=1, tune=False, set={"rounds": 2}, jobs=2)
assert [row["failed"] for row in comparison.table] == [0, 0]

viewer = subprocess.Popen([*CELLFED, "view", "my run", "--port", "0"], stderr=subprocess.PIPE)
try:
    address = re.search(r"http://(.*)/", viewer.stderr.readline().decode())[1]
    assert json.loads(fetch_page(address, "/api/overview")[1])["state"] == "finished"
    assert fetch_page(address, "/app.js")[0].startswith("text/javascript")
finally:
    viewer.kill()

if "--and-run" in sys.argv:
    live = cellfed.run("readings.toml", set={"rounds": 2, "data.scaling": "subnode"})
    assert np.allclose(*(run_result.model("aux").predict(np.ones((1, 1))) for run_result in (live, result)))
print("all steps passed")
