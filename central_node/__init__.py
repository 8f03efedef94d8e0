"""The central node: membership, rounds, attach, selection, type decisions, delivery and checkpoints."""
