"""The built-in methods. Each uses the public extension API and registers itself on import."""

from cellfed.methods import (  # noqa: F401
    adaptive,
    ditto,
    fedadam,
    fedamp,
    fedavg,
    fednova,
    fedper,
    fedproto,
    fedprox,
    fedrep,
    finetune,
    heterofl,
    ifca,
    individualized,
    local,
    pfedme,
    pooled,
    scaffold,
)
