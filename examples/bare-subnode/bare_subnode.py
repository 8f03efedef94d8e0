"""A subnode that depends only on the .proto files, grpcio, grpcio-tools and NumPy.

It attaches to a running job on this machine and trains a linear regression on the rows of a CSV file. It does not
subscribe to Redis; it requests each announced message on its gRPC stream instead.
"""

import argparse
import csv
import json
import queue
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
from google.protobuf import descriptor_pb2, message_factory

PROTOCOL_VERSION = 3


def compile_messages(proto_directory: Path) -> SimpleNamespace:
    """Return the message classes of the .proto files in `proto_directory`.

    They are built from descriptors, since generated modules would form a package `cellfed` that conflicts with the
    installed one.
    """
    with tempfile.NamedTemporaryFile() as output:
        options = [f"-I{proto_directory}", "--include_imports", f"--descriptor_set_out={output.name}"]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, "cellfed/v1/services.proto"], check=True)
        files = descriptor_pb2.FileDescriptorSet.FromString(output.read()).file
    return SimpleNamespace(
        **{name.split(".")[-1]: message_class for name, message_class in message_factory.GetMessages(files).items()}
    )


class SessionStream:
    """The Session RPC on `channel`, authenticated with `token`, as a stream of envelopes and payloads."""

    def __init__(self, channel: grpc.Channel, token: str, pb: SimpleNamespace):
        self._pb, self._outgoing, self._round = pb, queue.SimpleQueue(), 0
        session = channel.stream_stream(
            "/cellfed.v1.CentralNodeService/Session", pb.SessionRequest.SerializeToString, pb.SessionResponse.FromString
        )
        self._frames = session(iter(self._outgoing.get, None), metadata=[("authorization", f"Bearer {token}")])

    def send_message(self, payload: bytes = b"", **body):
        """Send an envelope with `body` and `payload` in one frame. A payload over 1 MiB would need chunk frames."""
        envelope = self._pb.Envelope(round=self._round, payload_size=len(payload), **body)
        self._outgoing.put(self._pb.SessionRequest(envelope=envelope, chunk=payload))

    def __iter__(self):
        """Yield (kind, body, payload) for each message. Announced messages precede the envelope that announces them."""
        while True:
            envelope, message = self._receive_message()
            self._round = envelope.round
            for announcement in envelope.announcements:
                self.send_message(repair_request={"digest": announcement.digest})
                yield self._receive_message()[1]
            yield message

    def _receive_message(self):
        frame = next(self._frames)
        envelope, payload = frame.envelope, frame.chunk
        while len(payload) < envelope.payload_size:
            payload += next(self._frames).chunk
        kind = envelope.WhichOneof("body")
        return envelope, (kind, getattr(envelope, kind), payload)


class UnsupportedRunError(Exception):
    """The run requires a feature that this minimal subnode does not implement."""


class LinearLearner:
    """A linear regression on the CSV file at `path`. Its weight vector has one weight per feature, then the bias."""

    def __init__(self, path: Path):
        with path.open(newline="", encoding="utf-8") as file:
            self._rows = list(csv.DictReader(file))
        # Of every six rows, four are for training, one is for validation and one is for testing.
        fold = np.arange(len(self._rows)) % 6
        self.training_mask, self.validation_mask, self.test_mask = fold < 4, fold == 4, fold == 5

    def build_profile(self, settings: dict) -> dict:
        """Return the DataProfile fields for the columns that the run's `settings` name."""
        features, targets = settings["data"]["features"], settings["data"]["targets"]
        if not features or not self._rows[0].keys() >= {*features, *targets}:
            raise UnsupportedRunError("it needs data.features and data.targets to name its columns exactly")
        return {
            "training_rows": self.training_mask.sum(),
            "validation_rows": self.validation_mask.sum(),
            "test_rows": self.test_mask.sum(),
            "input_shape": [len(features)],
            "outputs": len(targets),
            "features": {"names": features},
            "targets": {"names": targets},
        }

    def apply_model_spec(self, model_spec):
        """Validate `model_spec`, and scale the features and the target as it specifies."""
        hidden = json.loads(model_spec.parameters_json or "{}").get("hidden")
        if (model_spec.task, model_spec.structure, hidden, model_spec.outputs) != ("regression", "mlp", [], 1):
            raise UnsupportedRunError("it trains only one linear layer, for the regression of one target")
        self._features = np.c_[self._scale_columns(model_spec.features), np.ones(len(self._rows))]
        self._targets = self._scale_columns(model_spec.targets)[:, 0]
        (self._target_scale,) = np.frombuffer(model_spec.targets.scale, "<f8")

    def compute_loss(self, weights, row_mask) -> float:
        """Return the mean squared error of `weights` on the rows in `row_mask`, in scaled units."""
        return np.mean((self._features[row_mask] @ weights - self._targets[row_mask]) ** 2)

    def compute_rmse(self, weights, row_mask) -> float:
        """Return the root mean squared error of `weights` on the rows in `row_mask`, in the target's units."""
        return np.sqrt(self.compute_loss(weights, row_mask)) * self._target_scale

    def train_weights(self, weights, parameters):
        """Return `weights` after full-batch gradient descent with the step count and learning rate in `parameters`."""
        features, targets = self._features[self.training_mask], self._targets[self.training_mask]
        for _ in range(parameters.iterations):
            gradient = 2 * features.T @ (features @ weights - targets) / len(targets)
            weights = weights - parameters.learning_rate * gradient
        return weights

    def _scale_columns(self, scaling):
        values = np.array([[float(row[name]) for name in scaling.names] for row in self._rows])
        return (values - np.frombuffer(scaling.centre, "<f8")) / np.frombuffer(scaling.scale, "<f8")


def execute_instruction(stream: SessionStream, learner: LinearLearner, weights, layout, instruction):
    """Measure, validate and train `weights` as `instruction` specifies, and send the results on `stream`."""
    if instruction.measure:
        stream.send_message(measurement={"metrics": {"rmse": learner.compute_rmse(weights, learner.test_mask)}})
    report = (
        {"validation_metric": learner.compute_rmse(weights, learner.validation_mask)} if instruction.validate else {}
    )
    if not instruction.parameters.iterations:
        stream.send_message(ready=report)
        return
    payload = learner.train_weights(weights, instruction.parameters).astype("<f4").tobytes()  # S21
    header = {"part": "PART_WHOLE", "version": instruction.version + 1, "size": len(payload), "layout": layout}
    upload = {"sample_count": learner.training_mask.sum(), "parts": [header], **report}
    stream.send_message(payload, local_model_upload=upload)  # S22, or S1107 the first time


def run_session(stream: SessionStream, learner: LinearLearner, subnode_id: str) -> str:
    """Join as `subnode_id`, handle the messages on `stream` with `learner`, and return the Completion's reason."""
    # To return under the same id after a restart, a subnode would store its identity in a file.
    request = {"subnode": subnode_id, "credential": secrets.token_bytes(16), "identity": secrets.token_bytes(16)}
    stream.send_message(join_request=request | {"private_data": True, "protocol_version": PROTOCOL_VERSION})  # S1101
    for kind, body, payload in stream:
        match kind:
            case "resource_configuration":  # S1102
                stream.send_message(data_profile=learner.build_profile(json.loads(body.settings_json)))
            case "listen":
                stream.send_message(ready={})
            case "initial_model":  # S1103
                learner.apply_model_spec(body.blueprint)
                if body.parts:
                    raise UnsupportedRunError("it attaches only once the rounds have begun")
            case "federated_model_delivery" if is_uncompressed(body.header):  # S1103, S24
                weights, layout = np.frombuffer(payload, "<f4"), body.header.layout
            case "test_signalling" if body.trigger == "attach":  # S1104
                stream.send_message(test_result={"global_loss": learner.compute_loss(weights, learner.validation_mask)})
            case "training_instruction":
                execute_instruction(stream, learner, weights, layout, body)
            case "group_number" | "admission":
                pass
            case "completion":
                return body.reason
            case "refusal":
                sys.exit(f"{subnode_id} was rejected: {body.reason}")
            case _:
                raise UnsupportedRunError(f"it cannot handle {kind}; it needs fedavg with uncompressed weights")


def is_uncompressed(header) -> bool:
    """Return True if `header` describes complete weights, neither compressed nor a difference."""
    return not header.compression and not header.HasField("base_version")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("central", metavar="HOST:PORT")
    parser.add_argument("invitation", type=Path, help="from `cellfed invite`")
    parser.add_argument("data", type=Path, help="a CSV file, whose name becomes the subnode's id")
    parser.add_argument("--proto", type=Path, default=Path(__file__).resolve().parents[2] / "proto")
    arguments = parser.parse_args()
    pb, learner = compile_messages(arguments.proto), LinearLearner(arguments.data)
    token = json.loads(arguments.invitation.read_text())["join_token"]
    # From another machine, use TLS: trust the invitation's `authority`, and expect the name "central-node".
    with grpc.insecure_channel(arguments.central, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            print(run_session(SessionStream(channel, token, pb), learner, arguments.data.stem))
        except UnsupportedRunError as reason:
            sys.exit(f"{arguments.data.stem} leaves: {reason}")
        except grpc.RpcError as error:
            sys.exit(f"the stream to {arguments.central} ended: {error.details()}")


if __name__ == "__main__":
    main()
