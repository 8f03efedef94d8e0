"""Personalized federated learning for wireless networks.

Names are imported on first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ai_mgmt_node.aggregation.aggregators import aggregators as aggregator
    from ai_mgmt_node.federation.server import Server, Subnode, Upload
    from cellfed.api.entry_points import run, simulate
    from cellfed.api.results import Result
    from cellfed.inference.subnode_model import load_model
    from cellfed.studies import compare, sweep
    from cellfed_core.aggregation.compressors import Compressor
    from cellfed_core.aggregation.compressors import compressors as compressor
    from cellfed_core.attacks.kinds import attacks as attack
    from cellfed_core.config import Scenario
    from cellfed_core.data.shard import Rows
    from cellfed_core.errors import CellfedError
    from cellfed_core.methods.bundles import Bundles
    from cellfed_core.methods.method import Method, TestedMethod
    from cellfed_core.methods.registry import methods as method
    from cellfed_core.methods.weights import Weights
    from cellfed_core.models import Shape
    from cellfed_core.models import losses as loss
    from cellfed_core.models import models as model
    from cellfed_core.models import optimizers as optimizer
    from cellfed_core.models import schedules as schedule
    from cellfed_core.models.tasks import Task
    from cellfed_core.models.tasks import tasks as task
    from cellfed_core.radio.analog import AnalogChannel, AnalogScheme, Transceiver
    from cellfed_core.radio.analog import analog_schemes as analog_scheme
    from cellfed_core.radio.fading import FadingLinks
    from cellfed_core.radio.fading import fading_models as fading_model
    from central_node.evaluation.type_rules import Evidence
    from central_node.evaluation.type_rules import type_rules as type_rule
    from central_node.selection import Allocation, Candidates
    from central_node.selection import policies as policy
    from subnode.client.local import Local

__all__ = [
    "Allocation",
    "AnalogChannel",
    "AnalogScheme",
    "Bundles",
    "Candidates",
    "CellfedError",
    "Compressor",
    "Evidence",
    "FadingLinks",
    "Local",
    "Method",
    "Result",
    "Rows",
    "Scenario",
    "Server",
    "Shape",
    "Subnode",
    "Task",
    "TestedMethod",
    "Transceiver",
    "Upload",
    "Weights",
    "aggregator",
    "analog_scheme",
    "attack",
    "compare",
    "compressor",
    "fading_model",
    "load_model",
    "loss",
    "method",
    "model",
    "optimizer",
    "policy",
    "run",
    "schedule",
    "simulate",
    "sweep",
    "task",
    "type_rule",
]

_IMPORT_PATHS = {
    "Allocation": "central_node.selection:Allocation",
    "AnalogChannel": "cellfed_core.radio.analog:AnalogChannel",
    "AnalogScheme": "cellfed_core.radio.analog:AnalogScheme",
    "Bundles": "cellfed_core.methods.bundles:Bundles",
    "Candidates": "central_node.selection:Candidates",
    "CellfedError": "cellfed_core.errors:CellfedError",
    "Compressor": "cellfed_core.aggregation.compressors:Compressor",
    "Evidence": "central_node.evaluation.type_rules:Evidence",
    "FadingLinks": "cellfed_core.radio.fading:FadingLinks",
    "Local": "subnode.client.local:Local",
    "Method": "cellfed_core.methods.method:Method",
    "Result": "cellfed.api.results:Result",
    "Rows": "cellfed_core.data.shard:Rows",
    "Scenario": "cellfed_core.config:Scenario",
    "Server": "ai_mgmt_node.federation.server:Server",
    "Shape": "cellfed_core.models:Shape",
    "Subnode": "ai_mgmt_node.federation.server:Subnode",
    "Task": "cellfed_core.models.tasks:Task",
    "TestedMethod": "cellfed_core.methods.method:TestedMethod",
    "Transceiver": "cellfed_core.radio.analog:Transceiver",
    "Upload": "ai_mgmt_node.federation.server:Upload",
    "Weights": "cellfed_core.methods.weights:Weights",
    "aggregator": "ai_mgmt_node.aggregation.aggregators:aggregators",
    "attack": "cellfed_core.attacks.kinds:attacks",
    "analog_scheme": "cellfed_core.radio.analog:analog_schemes",
    "compare": "cellfed.studies:compare",
    "compressor": "cellfed_core.aggregation.compressors:compressors",
    "fading_model": "cellfed_core.radio.fading:fading_models",
    "load_model": "cellfed.inference.subnode_model:load_model",
    "loss": "cellfed_core.models:losses",
    "method": "cellfed_core.methods.registry:methods",
    "model": "cellfed_core.models:models",
    "optimizer": "cellfed_core.models:optimizers",
    "policy": "central_node.selection:policies",
    "run": "cellfed.api.entry_points:run",
    "schedule": "cellfed_core.models:schedules",
    "simulate": "cellfed.api.entry_points:simulate",
    "sweep": "cellfed.studies:sweep",
    "task": "cellfed_core.models.tasks:tasks",
    "type_rule": "central_node.evaluation.type_rules:type_rules",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _IMPORT_PATHS:
            raise AttributeError(f"module 'cellfed' has no attribute {name!r}")
        module, _, attribute = _IMPORT_PATHS[name].partition(":")
        return getattr(importlib.import_module(module), attribute)

    def __dir__() -> list[str]:
        return __all__
