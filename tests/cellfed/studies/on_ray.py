"""Start a Ray cluster and run the CLI against it. Ray probes external addresses, so this requires network isolation."""

import socket
import subprocess
import sys

import ray

assert [name for _, name in socket.if_nameindex()] == ["lo"], "requires a loopback-only network namespace"
cluster = ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20, _node_ip_address="127.0.0.1")
try:
    subprocess.run([sys.executable, "-m", "cellfed", *sys.argv[1:], "--ray", cluster["gcs_address"]], timeout=180)
finally:
    ray.shutdown()
