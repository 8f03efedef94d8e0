"""The [privacy] section."""

from pydantic import ConfigDict, Field

from cellfed_core.config.schema.section import Section


class Privacy(Section):
    """Differential privacy and secure aggregation. [Privacy](privacy.md) states each setting's guarantee."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    epsilon: float | None = Field(default=None, ge=0.01, le=500)
    """Enables differential privacy, with this total budget for the run. The privacy unit is one subnode."""
    delta: float = Field(default=1e-5, ge=1e-12, le=0.1)
    """The delta of the (`epsilon`, `delta`) guarantee. Keep it well below 1 / the number of subnodes."""
    secure_aggregation: bool = False
    """Masks every upload, so that the central and management nodes learn only sums."""
    classes: list[str] = Field(default_factory=list)
    """The class labels, if they are public. Otherwise `epsilon` omits the classes that few subnodes have."""

    @property
    def active_setting(self) -> str:
        """The key of the enabled privacy setting, for error messages; empty if neither is enabled."""
        return "privacy.epsilon" if self.epsilon else "privacy.secure_aggregation" if self.secure_aggregation else ""
