"""The gRPC paths of the methods in services.proto."""

from cellfed_core.protocol.v1.services_pb2 import DESCRIPTOR

_PATHS = {
    method.name: f"/{service.full_name}/{method.name}"
    for service in DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
SESSION = _PATHS["Session"]
MANAGE = _PATHS["Manage"]
GET_STATUS = _PATHS["GetStatus"]
REQUEST_TEST = _PATHS["RequestTest"]
STOP = _PATHS["Stop"]
REVOKE = _PATHS["Revoke"]
ORDER_HANDOVER = _PATHS["OrderHandover"]
