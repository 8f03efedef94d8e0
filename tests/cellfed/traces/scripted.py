"""Writes synthetic traces with the production trace writer, for tests that need exact or malicious content."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

from cellfed_core.protocol import pb
from cellfed_core.storage.run_directory import RunDirectory
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, MANAGER_NODE_NAME, TraceWriter

MALICIOUS_NAMES = [
    "<img src=x onerror=window.pwned=1>",
    "</script><script>window.pwned=1</script>",
    "a->>b: x\n%% end;#",
    "\x1b[2J\x9b31m",
    '=cmd|"/c calc"!A1',
    "__proto__",
]
MODEL_BYTES = 52_000


class TraceScript:
    """Writes synthetic rounds in which the last subnode is individualized and the second to last is the straggler."""

    def __init__(self, trace, subnodes):
        self.trace, self.subnodes = trace, list(subnodes)
        self.random = random.Random(0)

    def record_downlink(self, body, step, destinations, mode="unicast", size=40):
        self.trace.record_message(
            body, size, step, CENTRAL_NODE_NAME, destinations, mode, 7 if mode == "multicast" else None
        )

    def record_uplink(self, body, step, subnode, size=40):
        self.trace.record_message(body, size, step, subnode, [CENTRAL_NODE_NAME])

    def record_start(self):
        self.trace.record_event(
            "Started", "", CENTRAL_NODE_NAME, format_version=1, run="scripted", finished_rounds=0, metric="rmse"
        )
        for subnode_id in self.subnodes:
            self.record_uplink(pb.JoinRequest(subnode=subnode_id, credential=b"secret"), "S501", subnode_id)
        self.record_downlink(pb.GroupNumber(groups=dict.fromkeys(self.subnodes, 7)), "S501", self.subnodes, "broadcast")

    def record_attach(self, subnode_id):
        self.record_uplink(pb.JoinRequest(subnode=subnode_id), "S1101", subnode_id)
        self.record_downlink(pb.Admission(type=pb.MODEL_TYPE_GLOBAL), "S1105", [subnode_id])
        self.subnodes.insert(0, subnode_id)

    def record_resume(self, finished_rounds):
        self.trace.round = finished_rounds
        self.trace.record_event(
            "Resumed", "", CENTRAL_NODE_NAME, format_version=1, run="scripted", finished_rounds=finished_rounds
        )

    def record_round(self):
        trace, (*global_subnodes, individualized_subnode) = self.trace, self.subnodes
        trace.round += 1
        header = pb.PartHeader(part=pb.PART_WHOLE, version=trace.round, size=MODEL_BYTES)
        trace.record_event("Selection", "", CENTRAL_NODE_NAME, self.subnodes, policy="all")
        trace.record_event(
            "Mixing",
            "S23",
            MANAGER_NODE_NAME,
            [individualized_subnode],
            version=trace.round,
            weights={individualized_subnode: 0.75, global_subnodes[0]: 0.25},
        )
        for model_type, destinations, mode in (
            (pb.MODEL_TYPE_GLOBAL, global_subnodes, "multicast"),
            (pb.MODEL_TYPE_INDIVIDUALIZED, [individualized_subnode], "unicast"),
        ):
            self.record_downlink(
                pb.FederatedModelDelivery(type=model_type, header=header), "S24", destinations, mode, MODEL_BYTES
            )
        parameters = pb.TrainingParameters(iterations=20, learning_rate=0.1, loss="distance", batch_size=32)
        for subnode_id in self.subnodes:
            model_type = pb.MODEL_TYPE_INDIVIDUALIZED if subnode_id == individualized_subnode else pb.MODEL_TYPE_GLOBAL
            self.record_downlink(
                pb.TrainingInstruction(type=model_type, version=trace.round, parameters=parameters),
                "S24",
                [subnode_id],
            )
        for resource_block, subnode_id in enumerate(self.subnodes):
            self.record_uplink(pb.Measurement(metrics={"rmse": self.random.random()}), "", subnode_id)
            durations = {
                "downlink_s": 0.1,
                "training_s": 0.7 if subnode_id == global_subnodes[-1] else 0.3,
                "uplink_s": 0.2,
            }
            model_type = "individualized" if subnode_id == individualized_subnode else "global"
            trace.record_event(
                "LocalTraining",
                "S21",
                subnode_id,
                start_s=trace.round - 1,
                **durations,
                resource_block=resource_block,
                type=model_type,
            )
            upload = pb.LocalModelUpload(
                sample_count=100 + resource_block, parts=[header], training_s=self.random.random()
            )
            self.record_uplink(upload, "S22", subnode_id, MODEL_BYTES)
            trace.record_message(
                pb.LocalModelRelay(subnode=subnode_id, upload=upload),
                MODEL_BYTES,
                "S22",
                CENTRAL_NODE_NAME,
                [MANAGER_NODE_NAME],
            )
        trace.record_message(pb.AggregationResult(aggregated=True), 8, "S23", MANAGER_NODE_NAME, [CENTRAL_NODE_NAME])
        trace.record_event("Aggregation", "S23", MANAGER_NODE_NAME, self.subnodes, uploads=len(self.subnodes))


def append_trace(path, subnodes, write_records):
    """Append the records that `write_records(script)` produces to the run directory at `path`."""

    async def write_and_close():
        trace = TraceWriter(run_directory.trace)
        write_records(TraceScript(trace, subnodes))
        trace.close()

    path.mkdir(parents=True, exist_ok=True)
    run_directory = RunDirectory(path)
    with ThreadPoolExecutor() as pool:  # Playwright runs an event loop in the calling thread.
        pool.submit(asyncio.run, write_and_close()).result()
    return run_directory


def create_scripted_run(path, subnodes=("s1", "s2", "s3", "s4"), round_count=3):
    def write_records(script):
        script.record_start()
        for _ in range(round_count):
            script.record_round()

    return append_trace(path, subnodes, write_records)
