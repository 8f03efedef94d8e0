"""`cellfed run`: the nodes as real processes on this machine."""
