"""The subnode's side of the protocol: connection, rounds, uploads and local state."""
