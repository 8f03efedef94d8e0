"""The base class of every scenario section."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """The docstring under each setting is its entry in the generated reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )
