"""The names of a subnode's radio resources, shared by all nodes that configure them."""

from cellfed_core.protocol import pb


def plan_resources(run_id: str, subnode_id: str, cell: int, is_split: bool) -> pb.Resources:
    """Return the channel names for `subnode_id` in `cell` of `run_id`; `is_split` adds the individualized uplink."""
    return pb.Resources(
        broadcast=f"cellfed:{run_id}:cell-{cell}:broadcast",
        multicast_prefix=f"cellfed:{run_id}:cell-{cell}:group-",
        unicast=f"unicast:{subnode_id}",
        uplink=f"uplink:{subnode_id}",
        individualized_uplink=f"uplink:{subnode_id}:individualized" if is_split else "",
    )
