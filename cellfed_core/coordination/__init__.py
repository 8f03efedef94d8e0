"""The coordinator of a run: the round loop over its cells, the checkpoint and the reports."""
