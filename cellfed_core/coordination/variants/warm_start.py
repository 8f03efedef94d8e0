"""`model.start_from`: the models, types and scaling that a run inherits from a previous run."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cellfed_core.config import Scenario
from cellfed_core.config.loading import read_scenario
from cellfed_core.coordination.member import Member
from cellfed_core.coordination.variants.previous_model import inherit_scaling_and_classes
from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import split_payload
from cellfed_core.protocol.framing import join_payloads
from cellfed_core.protocol.layout import FEDERATED_PARTS
from cellfed_core.protocol.model_specs import has_local_scaling
from cellfed_core.storage.model_files import load_tensors, load_weights, read_model_spec, read_site_mean
from cellfed_core.storage.run_directory import RunDirectory, read_document


class PreviousRun:
    """A finished run's directory, or a single model file from which every subnode starts."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._directory = RunDirectory(path) if path.is_dir() else None
        if not path.exists():
            raise CellfedError(f"model.start_from is {path}, which does not exist")
        if self._directory and not self._directory.summary.exists():
            raise CellfedError(f"model.start_from is {path}, which has no models; `cellfed stop` ends a run with them")
        global_model_path = self._directory.get_model_path() if self._directory else path
        self._global_model_path = global_model_path if global_model_path.exists() else None

    @property
    def reference_model_path(self) -> Path:
        """The path of the global model, or else of the first subnode model."""
        files = (
            [self._global_model_path] if self._global_model_path else sorted(self._path.glob("models/*.safetensors"))
        )
        if not files:
            raise CellfedError(f"model.start_from is {self._path}, which has no models")
        return files[0]

    def copy_scaling_to(self, model_spec: pb.Blueprint) -> None:
        """Copy the previous run's scaling and classes into `model_spec`."""
        previous_spec = read_model_spec(self.reference_model_path)
        if new_classes := set(model_spec.classes) - set(previous_spec.classes):
            raise CellfedError(f"the data has the class {min(new_classes)!r}, which {self._path} was not trained for")
        pooled_scaling = pb.Scaling()
        pooled_scaling.CopyFrom(model_spec.features)
        inherit_scaling_and_classes(
            model_spec, self.reference_model_path, uses_local_scaling=has_local_scaling(model_spec)
        )
        if not self._global_model_path and read_site_mean(self.reference_model_path) is not None:
            # The saved scaling is specific to one subnode.
            model_spec.features.CopyFrom(pooled_scaling)

    def load_initial_weights(self, model: pb.InitialModel, built_weights: memoryview) -> memoryview:
        """Return the previous global weights for `model`, or `built_weights` if `model` has no federated parts."""
        if self._global_model_path:
            return load_weights(self._global_model_path, model)
        if any(header.part in FEDERATED_PARTS for header in model.parts):
            raise CellfedError(f"{self._path} has no global model; set model.start_from to one of its subnodes' files")
        return built_weights

    def load_subnode_weights(self, subnode: str, model: pb.InitialModel) -> memoryview | None:
        """Return the previous weights of `subnode` in the layout of `model`, or None if it has no model file."""
        has_subnode_model = self._directory and self._directory.get_model_path(subnode).exists()
        if self._directory and has_subnode_model:
            return load_weights(self._directory.get_model_path(subnode), model)
        return None

    def get_run_of_uncollected_model(self, subnode: str) -> str:
        """Return the run's id if `subnode` finished it and saved its model outside the run directory, or else ""."""
        entry = self._subnodes.get(subnode)
        if not (self._directory and entry and entry["present"]) or self._directory.get_model_path(subnode).exists():
            return ""
        path = self._directory.checkpoint / "run.json"
        return str(read_document(path)["run"]) if path.exists() else ""

    def copy_type_to(self, member: Member, scenario: Scenario) -> None:
        """Set the type and `own_share` under which `member` is served its previous model in a run of `scenario`."""
        if not (self._directory and (entry := self._subnodes.get(member.id))):
            return
        is_same_method = self._scenario.federation.method == scenario.federation.method
        # Methods such as `ditto` and `finetune` keep a personalized model under the type "global".
        is_personalized = entry["type"] != "global" or (not is_same_method and self._has_personalized_model(member.id))
        member.type = "individualized" if is_personalized else "global"
        # A summed run's share scales the offset from the global model, and the saved model already includes it.
        retains_own_share = entry["own_share"] is not None and not (
            scenario.sum_only_setting or self._scenario.sum_only_setting
        )
        member.own_share = entry["own_share"] if retains_own_share else 1.0

    def _has_personalized_model(self, subnode: str) -> bool:
        if not (self._global_model_path and (path := RunDirectory(self._path).get_model_path(subnode)).exists()):
            return False
        global_tensors, personalized = load_tensors(self._global_model_path), load_tensors(path)
        return not all(
            name in global_tensors and np.array_equal(tensor, global_tensors[name])
            for name, tensor in personalized.items()
        )

    @cached_property
    def _scenario(self) -> Scenario:
        return read_scenario(RunDirectory(self._path).scenario)

    @cached_property
    def _subnodes(self) -> Mapping[str, Any]:
        return read_document(self._directory.summary)["subnodes"] if self._directory else {}


def build_catch_up_relay(
    member: Member, model: pb.InitialModel, weights: memoryview
) -> tuple[pb.LocalModelRelay, memoryview]:
    """Wrap the previous `weights` of `member` as a catch-up upload of `model` for the management node."""
    parts = [part for part in split_payload(model.parts, weights) if part.header.part in FEDERATED_PARTS]
    upload = pb.LocalModelUpload(sample_count=member.training_rows, parts=[part.header for part in parts])
    relay = pb.LocalModelRelay(
        subnode=member.id,
        variant=member.variant,
        type=pb.MODEL_TYPE_INDIVIDUALIZED,
        upload=upload,
        catch_up=True,
        own_share=member.own_share,
    )
    return relay, join_payloads([part.data for part in parts])
