"""The link models, by their name in `radio.link_model`."""

from collections.abc import Callable

from cellfed_core.config.schema.radio import Radio
from cellfed_core.radio.link_models.base import Direction, LinkModel
from cellfed_core.radio.link_models.nr import NrLink
from cellfed_core.radio.link_models.shannon import ShannonLink

LINK_MODELS: dict[str, Callable[[Radio, Direction], LinkModel]] = {"shannon": ShannonLink, "nr": NrLink}
