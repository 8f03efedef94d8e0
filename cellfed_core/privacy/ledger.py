"""The record of a run's privacy releases. It is written before each release and is never rolled back."""

import json
from collections.abc import Sequence
from pathlib import Path

from cellfed_core.config import Scenario
from cellfed_core.coordination.variants.warm_start import PreviousRun
from cellfed_core.errors import CellfedError
from cellfed_core.privacy.accounting import Release
from cellfed_core.storage.model_files import read_privacy_releases
from cellfed_core.storage.run_directory import RunDirectory, read_document, write_document

FIRST_SUM_NUMBER = -100
"""The number of the first initialization sum. These precede the rounds' sums, which start at 1."""


class PrivacyLedger:
    """Persists the noisy releases and the number of the last unmasked sum."""

    def __init__(self, directory: RunDirectory, scenario: Scenario, has_started: bool) -> None:
        self._path = directory.privacy
        if self._path.exists():
            document = read_document(self._path)
            self.releases = [Release(**release) for release in document["releases"]]
            self._last_unmasked = int(document["last_unmasked"])
        elif has_started:
            raise CellfedError(f"{self._path} is missing, so the privacy budget spent by this run is unknown")
        else:
            self.releases, self._last_unmasked = load_inherited_releases(scenario), FIRST_SUM_NUMBER - 1
            self._save_document()

    def record_release(self, noise_multiplier: float, sampling_rate: float) -> None:
        """Durably record one release with `noise_multiplier` and `sampling_rate`."""
        self.releases = add_release(self.releases, noise_multiplier, sampling_rate)
        self._save_document()

    def may_have_unmasked(self, sum_number: int) -> bool:
        """Return True if unmasking of sum `sum_number` may already have started."""
        return sum_number <= self._last_unmasked

    def record_unmasking(self, sum_number: int) -> None:
        """Durably record that unmasking of sum `sum_number` is starting."""
        if not self.may_have_unmasked(sum_number):
            self._last_unmasked = sum_number
            self._save_document()

    def serialize_releases(self) -> str:
        """Return the releases as JSON, for a model file's metadata."""
        return json.dumps([release._asdict() for release in self.releases])

    def _save_document(self) -> None:
        releases = [release._asdict() for release in self.releases]
        write_document(self._path, {"releases": releases, "last_unmasked": self._last_unmasked}, durable=True)


def add_release(releases: Sequence[Release], noise_multiplier: float, sampling_rate: float) -> list[Release]:
    """Return `releases` extended by one sum with `noise_multiplier` and `sampling_rate`."""
    if releases and releases[-1][:2] == (noise_multiplier, sampling_rate):
        return [*releases[:-1], releases[-1]._replace(sums=releases[-1].sums + 1)]
    return [*releases, Release(noise_multiplier, sampling_rate, 1)]


def load_inherited_releases(scenario: Scenario) -> list[Release]:
    """Return the releases of the model that `scenario` takes weights or scaling from; they count against its budget."""
    if not (scenario.privacy.epsilon and (path := scenario.model.start_from or scenario.data.scaling_from)):
        return []
    if (releases := read_privacy_releases(PreviousRun(Path(path)).reference_model_path)) is None:
        raise CellfedError(f"{path} was made without privacy.epsilon, or for one subnode, so no budget could cover it")
    return [Release(**release) for release in releases]
