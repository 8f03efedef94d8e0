"""Re-exports every protobuf message from one module."""

# ruff: noqa: F403
from cellfed_core.protocol.v1.attach_pb2 import *
from cellfed_core.protocol.v1.backhaul_pb2 import *
from cellfed_core.protocol.v1.envelope_pb2 import *
from cellfed_core.protocol.v1.handover_pb2 import *
from cellfed_core.protocol.v1.lifecycle_pb2 import *
from cellfed_core.protocol.v1.management_pb2 import *
from cellfed_core.protocol.v1.model_pb2 import *
from cellfed_core.protocol.v1.privacy_pb2 import *
from cellfed_core.protocol.v1.round_pb2 import *
from cellfed_core.protocol.v1.services_pb2 import *
from cellfed_core.protocol.v1.testing_pb2 import *
from cellfed_core.protocol.v1.versions_pb2 import *
