"""Generates the Python stubs from proto/, or with --check fails if the committed ones are stale."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STUBS_DIRECTORY = ROOT / "cellfed_core/protocol/v1"


def generate_stubs() -> dict[str, str]:
    protos = sorted(str(path) for path in (ROOT / "proto").rglob("*.proto"))
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as output_directory:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}"]
        subprocess.run(
            [*protoc, f"--python_out={output_directory}", f"--mypy_out=quiet:{output_directory}", *protos],
            check=True,
            env=environment,
        )
        # protoc imports by proto package, which would point at the user-facing `cellfed` package.
        return {
            path.name: path.read_text().replace("from cellfed.v1 import", "from cellfed_core.protocol.v1 import")
            for path in Path(output_directory).rglob("*_pb2.py*")
        }


def main() -> None:
    expected = generate_stubs()
    committed = {path.name: path.read_text() for path in STUBS_DIRECTORY.glob("*_pb2.py*")}
    if "--check" in sys.argv:
        sys.exit(0 if expected == committed else "The stubs are stale: run `make stubs`.")
    for name in committed.keys() - expected.keys():
        (STUBS_DIRECTORY / name).unlink()
    for name, text in expected.items():
        (STUBS_DIRECTORY / name).write_text(text)


if __name__ == "__main__":
    main()
