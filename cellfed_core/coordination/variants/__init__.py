"""The model variants of a run, built from the subnodes' data profiles or from a previous run."""
