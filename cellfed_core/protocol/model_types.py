"""Mapping between model type names and their protobuf enum values."""

from typing import Literal

from cellfed_core.protocol import pb

TypeName = Literal["global", "individualized", "local"]
MODEL_TYPES_BY_NAME: dict[TypeName, "pb.ModelType.ValueType"] = {
    "global": pb.MODEL_TYPE_GLOBAL,
    "individualized": pb.MODEL_TYPE_INDIVIDUALIZED,
    "local": pb.MODEL_TYPE_LOCAL,
}
TYPE_NAMES = {enum_value: name for name, enum_value in MODEL_TYPES_BY_NAME.items()}
