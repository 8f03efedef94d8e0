"""The [attack] section."""

from pydantic import Field

from cellfed_core.config.schema.section import Section


class Attack(Section):
    """Makes some of a simulation's subnodes [misbehave](robustness.md). Results count only the others."""

    kind: str = "none"
    """`none`, `label_flip`, `sign_flip`, `gaussian`, `alie`, `ipm`, or a custom attack."""
    fraction: float | None = Field(default=None, ge=0, lt=1)
    """The fraction of the subnodes that attack, drawn from the seed; by default 0.25."""
    subnodes: list[str] = Field(default_factory=list)
    """The attackers' ids, instead of a draw. A run's stored scenario lists those that were drawn."""
    scale: float | None = None
    """The attack's strength; by default 1 for `sign_flip` and `gaussian`, 1.5 for `alie` and 2 for `ipm`."""

    def is_attacker(self, subnode_id: str) -> bool:
        """Return whether `subnode_id` attacks in this run."""
        return self.kind != "none" and subnode_id in self.subnodes
