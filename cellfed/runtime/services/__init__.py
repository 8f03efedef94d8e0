"""Each node on real gRPC and Redis. A module per node, so that a process imports only what it runs."""
