"""The capabilities that a part of a run requires or withholds, and the search for conflicts between parts.

A run has every capability that none of its parts withholds, so a part never has to name another part.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from itertools import permutations


class Capability(Enum):
    """A property of a run. The value completes "X needs ..." in an error message."""

    INDIVIDUAL_UPDATES = "individual uploads"
    SUMMABLE_ENCODING = "an encoding whose values can be summed"
    FIXED_COHORT = "a cohort that is fixed before the uploads"
    MIXED_LAYOUTS = "uploads of different sizes"
    DIGITAL_UPLINK = "a digital uplink for each subnode"
    BOUNDED_CHANNEL = "an uplink with a bounded gain"
    DATA_DEPENDENT_CONTROL = "the subnodes' losses or row counts"
    SERVER_STATE = "the server's state"
    CELL_SUMS = "sums in the cells"
    MANAGEMENT_NODE = "a management node"
    RADIO = "a [radio]"
    CHANNEL_GAINS = "each link's gain"
    TEST_LOSSES = "the tests' losses"
    ROWS = "rows of data"

    def require(self, purpose: str) -> "Declaration":
        """Return the declaration of a part that requires only this capability, for `purpose`."""
        return Declaration(requires={self: purpose})

    def withhold(self, reason: str) -> "Declaration":
        """Return the declaration of a part that withholds only this capability, for `reason`."""
        return Declaration(withholds={self: reason})


SUMS_UPLOADS = {
    Capability.INDIVIDUAL_UPDATES: "provides only their sum",
    Capability.MIXED_LAYOUTS: "sums them in one layout",
}
"""What a part withholds if it sums the uploads."""


@dataclass(frozen=True)
class Declaration:
    """What one part requires and withholds."""

    requires: Mapping[Capability, str] = field(default_factory=dict)
    """For each capability, a purpose such as "to rank them"."""
    withholds: Mapping[Capability, str] = field(default_factory=dict)
    """For each capability, a reason that follows the setting's name, such as "reveals only their sum"."""


def find_conflicts(parts: Mapping[str, Declaration]) -> Iterator[str]:
    """Yield a message for each capability that one of `parts`, keyed by setting, requires and another withholds."""
    for (setting, part), (other_setting, other_part) in permutations(parts.items(), 2):
        for capability, purpose in part.requires.items():
            if reason := other_part.withholds.get(capability):
                yield f"{setting} needs {capability.value} {purpose}, and {other_setting} {reason}"
