"""Detects the coordinate columns of a table by their names."""

import re
from collections.abc import Sequence

from cellfed_core.data.readers.table import split_words

NORTH_AXIS_BY_EAST_AXIS = {"x": "y", "east": "north", "easting": "northing", "eastings": "northings"}
NORTH_AXIS_BY_EAST_AXIS |= {"lon": "lat", "lng": "lat", "long": "lat", "longitude": "latitude", "e": "n"}
_AXIS_PREFIXES = "pos|position|coord|loc|utm|gps|rx|tx|ue|ref|true|est"
_AXIS_SUFFIXES = "pos|position|coord|coordinate|loc|true|est"
_COMPOUND_AXIS_PATTERN = re.compile(
    rf"({_AXIS_PREFIXES})?({'|'.join([*NORTH_AXIS_BY_EAST_AXIS, *NORTH_AXIS_BY_EAST_AXIS.values()])}"
    rf")({_AXIS_SUFFIXES})?"
)
HEIGHT_WORDS = {"z", "floor", "level", "storey", "building", "height", "altitude", "alt"}
# A column with one of these words is an axis of a measurement, not of a position.
NON_POSITION_WORDS = {
    *("acc", "accel", "acceleration", "accelerometer", "gyro", "gyr", "gyroscope", "mag", "magnetic", "magnetometer"),
    *("vel", "velocity", "speed", "v", "a", "g", "gravity", "rot", "rotation", "orientation", "angle", "quat", "force"),
    *("err", "error", "std", "var", "accuracy", "delta", "field", "linear", "angular"),
    *("rss", "rssi", "rsrp", "power", "dbm", "db", "wind", "antenna"),
}
# A column with one of these words is the transmitter's position, not the receiver's.
TRANSMITTER_WORDS = {"tx", "bs", "ap", "anchor", "gw", "gateway", "cell", "site", "tower", "enb", "gnb", "station"}
ESTIMATE_WORDS = {"est", "estimate", "estimated", "pred", "predicted"}


def find_coordinate_pairs(names: Sequence[str]) -> list[tuple[str, str]]:
    """Return the pairs of `names` that differ only in the axis, most likely pair first, each in column order."""
    names_by_words = {tuple(_split_axis_words(name)): name for name in reversed(names)}
    pairs = []
    for words, name in names_by_words.items():
        for index, word in enumerate(words):
            north_column = names_by_words.get(
                (*words[:index], NORTH_AXIS_BY_EAST_AXIS.get(word, ""), *words[index + 1 :])
            )
            if north_column and not NON_POSITION_WORDS.intersection(words):
                first, second = sorted((name, north_column), key=names.index)
                pairs.append((is_secondary_position(name), names.index(first), (first, second)))
    return [pair for *_, pair in sorted(pairs)]


def is_secondary_position(name: str) -> bool:
    """Return whether column `name` is a transmitter's position or an estimated position."""
    return is_transmitter_position(name) or bool(ESTIMATE_WORDS.intersection(_split_axis_words(name)))


def is_transmitter_position(name: str) -> bool:
    """Return whether column `name` is a transmitter's position."""
    return bool(TRANSMITTER_WORDS.intersection(_split_axis_words(name)))


def _split_axis_words(name: str) -> list[str]:
    """Split `name` into words, separating an axis from its prefix or suffix, as in xpos or ECoord."""
    word_groups = [
        match.groups() if (match := _COMPOUND_AXIS_PATTERN.fullmatch(word)) else (word,) for word in split_words(name)
    ]
    return [word for group in word_groups for word in group if word]
