"""Keyword sets and predicates that infer a column's role from its name."""

import re
from collections.abc import Collection

from cellfed_core.data.readers.table import split_words

# Words that name a subnode column, in order of preference.
SUBNODE_WORDS = (
    *("subnode", "client", "phone", "smartphone", "device", "dev", "ue", "imsi", "imei", "anchor", "node", "mote"),
    *("sensor", "user", "participant", "subject", "vehicle", "station", "site", "receiver", "gateway", "scenario"),
    *("cell", "gnb", "gnodeb", "enb", "enodeb", "bs", "basestation", "ap", "tag"),
)
# In a single-device log, these words name the serving cell column, whose value changes at each handover.
SERVING_CELL_WORDS = {
    "cell", "gnb", "gnodeb", "enb", "enodeb", "bs", "basestation", "ap", "gateway", "site", "node", "station",
}  # fmt: skip
TRANSMITTER_WORDS = {
    "bssid", "bss", "ssid", "ss", "ap", "wap", "accesspoint", "beacon", "anchor", "gateway", "gw", "tx", "transmitter",
    "cell", "pci", "bs", "basestation", "minor",
}  # fmt: skip
ID_SUFFIXES = {"id", "ids", "idx", "index", "no", "nr", "num", "number", "name", "code", "model", "type", "mac", "eui"}
IDENTIFIER_WORDS = {
    *("id", "idx", "index", "seq", "sequence", "seqno", "sn", "counter", "cnt", "fcnt", "serial", "uuid", "unnamed"),
    *("pci", "lac", "tac", "eci", "mcc", "mnc", "imsi", "imei", "iccid", "ip", "filename", "path", "url", "fold"),
}
COUNTER_WORDS = {
    "scan", "sample", "frame", "packet", "pkt", "row", "record", "measurement", "rep", "repetition", "step",
    "iteration", "snapshot", "entry", "reading", "message", "msg", "slot", "n", "i",
}  # fmt: skip
GROUP_WORDS = {
    "file", "link", "run", "session", "trial", "experiment", "trace", "trajectory", "route", "trip", "drive", "seq",
    "sequence", "recording", "capture", "point", "rp", "refpoint", "spot", "position", "pos", "location", "loc",
    "track", "walk", "episode", "pass", "group",
}  # fmt: skip
LOCATION_WORDS = {
    "room", "zone", "area", "region", "space", "location", "loc", "position", "pos", "place", "point", "rp",
}  # fmt: skip
COMMENT_WORDS = {"note", "notes", "comment", "comments", "remark", "remarks", "description"}
LABEL_WORDS = {"label", "labels", "class", "los", "nlos", "category", "groundtruth"}
LIKELY_LABEL_WORDS = {"room", "zone", "location", "activity", "gesture", "fault", "anomaly", "occupancy", "occupied"}
LIKELY_LABEL_WORDS |= {"modulation", "attack", "outcome", "blockage", "blocked", "failure"}
RATE_WORDS = {"throughput", "bitrate", "tput", "thp", "thr", "goodput", "datarate"}
UPLINK_WORDS = {"ul", "uplink", "up", "upload", "tx"}
DECIBEL_WORDS = {"rsrp", "rsrq", "rssi", "rss", "sinr", "snr", "db", "dbm", "power", "loss", "pathloss"}
DISTANCE_WORDS = {"distance", "dist", "range"}
QUANTITY_WORDS = DECIBEL_WORDS | RATE_WORDS | DISTANCE_WORDS | {"freq", "frequency", "hz", "mhz", "ghz", "m", "km"}
QUANTITY_WORDS |= {
    "angle",
    "deg",
    "azimuth",
    "speed",
    "height",
    "cqi",
    "temperature",
    "temp",
    "humidity",
    "hour",
    "delay",
}
QUANTITY_WORDS |= {"latency", "rtt", "ms", "kbps", "mbps", "bytes", "voltage", "load"}
WEIGHT_PREFIX_PATTERN = "sample|sampling|row|instance|example|observation|obs|record|importance|loss|class|survey"
_JOINED_SUFFIX = re.compile(r"(?<=[a-z]{2})(id|hex)$")
_WORDS_ENDING_IN_ID = {
    "grid", "valid", "invalid", "centroid", "hybrid", "humid", "rapid", "mid", "android", "solid", "liquid", "fluid",
    "acid", "paid", "void", "avoid", "rigid",
}  # fmt: skip


def tokenize_name(name: str) -> list[str]:
    """Split `name` into lowercase words, including an unseparated suffix as in PHONEID."""
    tokens = split_words(name)
    if tokens and tokens[-1] not in _WORDS_ENDING_IN_ID and (suffix := _JOINED_SUFFIX.search(tokens[-1])):
        return [*tokens[:-1], tokens[-1][: suffix.start()], suffix[0]]
    return tokens


def has_word(name: str, vocabulary: Collection[str]) -> bool:
    """Return whether any word of `name` is in `vocabulary`."""
    return any(word in vocabulary for word in tokenize_name(name))


def is_rate(name: str) -> bool:
    """Return whether `name` denotes a data rate."""
    has_direction = has_word(name, UPLINK_WORDS | {"dl", "downlink", "down", "download"})
    return has_word(name, RATE_WORDS) or (has_direction and has_word(name, {"mbps", "kbps", "bps", "rate", "speed"}))


def is_sample_weight(name: str) -> bool:
    """Return whether `name` denotes a sample weight."""
    return re.fullmatch(f"({WEIGHT_PREFIX_PATTERN})(weight|wgt|wt)s?", "".join(split_words(name))) is not None


def get_id_subject(name: str) -> str:
    """Return the entity that the id column `name` identifies: `phone` for "Phone ID"."""
    return "".join(word for word in tokenize_name(name) if word not in ID_SUFFIXES)


def is_identifier(name: str) -> bool:
    """Return whether `name` denotes an id, an index or a counter."""
    tokens = tokenize_name(name)
    is_counter = get_id_subject(name) in COUNTER_WORDS or get_id_subject(name).removesuffix("no") in COUNTER_WORDS
    is_numbered = len(tokens) > 1 and tokens[-1] in ("no", "nr", "num", "number", "hex") and tokens[0] != "eb"
    is_index_of_quantity = (
        "index" in tokens and len(tokens) > 1 and not (is_counter or get_id_subject(name) in GROUP_WORDS)
    )
    has_identifier_word = has_word(name, IDENTIFIER_WORDS) and not is_index_of_quantity
    return (
        not tokens or has_identifier_word or is_counter or is_numbered or get_id_subject(name) in ("", "file", "image")
    )
