"""The display texts of settings, values and metrics in a study's figures and LaTeX table."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from cellfed.studies.entries import VALUE_ONLY_LABELS
from cellfed.traces.metrics import Metric

UNITS_BY_SUFFIX = {
    "s": "s",
    "m": "m",
    "j": "J",
    "w": "W",
    "hz": "Hz",
    "db": "dB",
    "dbm": "dBm",
    "deg": "degrees",
    "bps": "bit/s",
    "mps": "m/s",
}
ACRONYMS = ("snr", "sinr", "bler", "harq", "mcs", "csi", "cpu")


@dataclass
class FigureLabels:
    """Derives labels from identifiers. `custom` maps an identifier or a default label to its replacement."""

    custom: Mapping[str, str] = field(default_factory=dict)
    used_keys: set[str] = field(default_factory=set)

    def get_text(self, default: str, *identifiers: str) -> str:
        """Return the custom label for the first of `identifiers` or `default` that has one, or else `default`."""
        for key in (*identifiers, default):
            if key in self.custom:
                self.used_keys.add(key)
                return self.custom[key]
        return default

    def format_metric(self, metric: Metric) -> str:
        """Return the axis label of `metric`."""
        return self.get_text(_capitalize(metric.label), "metric", metric.name)

    def format_setting(self, key: str, all_keys: Collection[str] = ()) -> str:
        """Return the label of the setting `key`, with its section if another of `all_keys` has the same name."""
        name = key.rpartition(".")[2]
        is_ambiguous = any(other_key != key and other_key.endswith(f".{name}") for other_key in all_keys)
        words = (key if is_ambiguous else name).replace(".", "_").split("_")
        unit = f" ({UNITS_BY_SUFFIX[words.pop()]})" if len(words) > 1 and words[-1] in UNITS_BY_SUFFIX else ""
        text = " ".join(word.upper() if word in ACRONYMS else word for word in words)
        return self.get_text(_capitalize(text) + unit, key)

    def format_value(self, value: str) -> str:
        """Return the label of a setting's `value`."""
        return self.get_text(value.replace("_", " ") if value.isidentifier() else value, value)

    def format_series(self, settings: Mapping[str, str]) -> str:
        """Return the legend entry of the series with `settings`."""
        texts = (
            self.format_value(value)
            if key in VALUE_ONLY_LABELS
            else f"{self.format_setting(key, settings)}: {self.format_value(value)}"
            for key, value in settings.items()
        )
        return self.get_text(", ".join(texts) or "mean over subnodes")


def _capitalize(text: str) -> str:
    return text[:1].upper() + text[1:]
