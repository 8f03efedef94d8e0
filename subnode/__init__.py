"""The subnode: stores local data, trains and tests models, and maintains one stream to the central node."""
