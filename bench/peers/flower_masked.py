"""Flower's SecAgg+ in its simulation engine, on a model that is never trained. Prints each round's end time.

flower_masked.py CLIENTS MEGABYTES ROUNDS SHARES
"""

import sys
import time

import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerApp, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.simulation import run_simulation

LAYER_COUNT = 10


class EchoClient(NumPyClient):
    def fit(self, parameters, config):
        return [layer + np.float32(0.001) for layer in parameters], 1000, {}


def main(client_count: int, megabytes: float, rounds: int, share_count: int) -> None:
    layers = np.random.default_rng(0).random((LAYER_COUNT, int(megabytes * 1e6 / 4 / LAYER_COUNT)), np.float32)

    def print_round_end(round_number, averaged, _):
        if round_number:
            assert abs(np.mean(averaged[0] - layers[0]) - 0.001 * round_number) < 1e-4, "the round did not aggregate"
            print("round", time.perf_counter(), flush=True)

    def run_workflow(grid, context):
        strategy = FedAvg(
            fraction_evaluate=0,
            min_fit_clients=client_count,
            min_available_clients=client_count,
            initial_parameters=ndarrays_to_parameters(list(layers)),
            evaluate_fn=print_round_end,
        )
        workflow = DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(share_count, share_count // 2 + 1))
        workflow(grid, LegacyContext(context, ServerConfig(rounds), strategy))

    server = ServerApp()
    server.main()(run_workflow)
    backend = {"init_args": {"_node_ip_address": "127.0.0.1"}, "client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(
        server,
        ClientApp(lambda context: EchoClient().to_client(), [secaggplus_mod]),
        client_count,
        backend_config=backend,
    )


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
