"""A copy of a method's server-side state from its best round, which the coordinator can restore."""

from ai_mgmt_node.federation.server import Server
from cellfed_core.methods.state import State, copy_state


def copy_method_state(server: Server) -> State:
    """Return a copy of the state of `server` and of its subnode records. Weights are immutable, and so are shared."""
    records = {subnode_id: record.state for subnode_id, record in server.subnodes.items()}
    retained: State = copy_state({"server": server.state, "subnodes": records})
    return retained


def restore_method_state(server: Server, retained: State) -> None:
    """Replace the state of `server` with `retained`. The records of subnodes that joined since are unchanged."""
    retained = copy_state(retained)
    server.state = retained["server"]
    for subnode_id, record in server.subnodes.items():
        record.state = retained["subnodes"].get(subnode_id, record.state)
    server.cache.clear()
