"""Message transports: gRPC, Redis pub/sub and in-memory queues."""
