"""The uplinks of a set of subnodes in one round."""

from dataclasses import dataclass

from cellfed_core.config.schema.radio import Radio
from cellfed_core.radio.keyed_random import Floats
from cellfed_core.radio.link_models.base import LinkModel, LinkQuality


@dataclass(frozen=True)
class Uplinks:
    """Uplink state with one row per subnode and one column per resource block, or one column if blocks are equal."""

    settings: Radio
    link_model: LinkModel
    gain: Floats
    """Includes fading. With a rate table, this and `interference_and_noise_w` are NaN."""
    mean_gain: Floats
    """Excludes fading."""
    estimated_gain: Floats
    """The gain that link adaptation assumes."""
    interference_and_noise_w: Floats
    transmit_w: Floats
    """Each subnode's default transmit power."""
    fixed_bps: Floats | None = None
    """Rates that do not follow from the SINR."""

    def compute_quality(self, transmit_w: Floats) -> LinkQuality:
        """Return the uplink quality at `transmit_w`, which has one power per subnode."""
        scale = transmit_w[:, None] / self.interference_and_noise_w
        sinr = scale * self.gain
        estimated_sinr = sinr if self.estimated_gain is self.gain else scale * self.estimated_gain
        quality = self.link_model.compute_quality(sinr, scale * self.mean_gain, estimated_sinr)
        return quality if self.fixed_bps is None else quality._replace(rate_bps=self.fixed_bps)
