"""Transfers an untrained model over Flower's fastest path, the legacy gRPC API. Prints each round's end time.

flower_echo.py server CLIENTS MEGABYTES ROUNDS | flower_echo.py clients COUNT
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, SimpleClientManager, start_server
from flwr.server.strategy import FedAvg

ADDRESS = "127.0.0.1:8080"
LAYER_COUNT = 10


def run_server(client_count: str, megabytes: str, rounds: str) -> None:
    layers = np.random.default_rng(0).random((LAYER_COUNT, int(float(megabytes) * 1e6 / 4 / LAYER_COUNT)), np.float32)

    class FullParticipationManager(SimpleClientManager):
        def sample(self, num_clients, min_num_clients=None, criterion=None):
            return super().sample(int(client_count), int(client_count), criterion)

    def print_round_end(round_number, *_):
        if round_number:
            print("round", time.perf_counter(), flush=True)

    initial_parameters = ndarrays_to_parameters(list(layers))
    strategy = FedAvg(
        fraction_evaluate=0, initial_parameters=initial_parameters, evaluate_fn=print_round_end, accept_failures=False
    )
    config = ServerConfig(int(rounds))
    start_server(server_address=ADDRESS, strategy=strategy, client_manager=FullParticipationManager(), config=config)


class EchoClient(NumPyClient):
    def fit(self, parameters, config):
        return [layer + np.float32(0.001) for layer in parameters], 1, {}


def run_clients(count: str) -> None:
    with ThreadPoolExecutor(int(count)) as threads:
        for _ in range(int(count)):
            threads.submit(start_client, server_address=ADDRESS, client=EchoClient().to_client(), insecure=True)


if __name__ == "__main__":
    {"server": run_server, "clients": run_clients}[sys.argv[1]](*sys.argv[2:])
