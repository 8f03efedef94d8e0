"""Helpers for small private runs that record the messages of the central node."""

import asyncio

import numpy as np
import pytest

import cellfed
from ai_mgmt_node.federation.method_runner import Federation
from cellfed_core.protocol import pb
from subnode.client import uplink
from tests.cluster import Cluster, InterceptedLink

MASKED = {"privacy.secure_aggregation": True}
SMALL_ECHO = {"model.megabytes": 0.002, "federation.measure_every": 0, "federation.subnodes": 16, "rounds": 1}


def list_subnode_ids(count):
    return [f"ue-{index:03}" for index in range(1, count + 1)]


def load_global_vector(result):
    from safetensors.numpy import load_file

    return np.concatenate(
        [tensor.ravel() for _, tensor in sorted(load_file(result.directory.get_model_path()).items())]
    )


def compute_fixed_update(subnode, size):
    return np.random.default_rng(list(subnode.encode())).standard_normal(size).astype(np.float32) / 100


class FixedUpdateMethod(cellfed.Method):
    """Each subnode's update is a fixed random vector that is seeded by its id."""

    def train(self, local, received):
        model = received["model"]
        ((part, vector),) = model.vectors.items()
        return {"model": cellfed.Weights(model.layout, {part: vector + compute_fixed_update(local.id, len(vector))})}


def zero_subnode_terms(patch, subnode_id):
    """Make `subnode_id` add zeros to every private sum."""
    initialize, build_term, profiles = uplink.Uploader.__init__, uplink.build_statistics_term, []

    def initialize_with_zeroing(self, own_id, settings, profile):
        initialize(self, own_id, settings, profile)
        if own_id == subnode_id:
            profiles.append(profile)
            self._steps.insert(len(self._steps) - bool(self._masking), lambda update: update.words.fill(0))

    def build_zeroed_term(settings, profile, request):
        return build_term(settings, profile, request) * all(profile is not zeroed for zeroed in profiles)

    patch.setattr(uplink.Uploader, "__init__", initialize_with_zeroing)
    patch.setattr(uplink, "build_statistics_term", build_zeroed_term)


class RecordingCluster(Cluster):
    """Records subnode messages in `received`. If `should_drop(subnode, message)`, that subnode's stream is closed
    instead.
    """

    def __init__(self, path, scenario, settings, data=None, should_drop=lambda subnode, message: False):
        super().__init__(path, scenario, settings, data)
        self.received, self.sent, self._should_drop = [], [], should_drop

    def start_subnode(self, subnode="", wrap_link=None, **settings):
        def recording_wrapper(link):
            def record_outgoing(message):
                if self._should_drop(subnode, message):
                    self.tasks[subnode].cancel()
                    link.close()
                    return []
                self.received.append((subnode, message))
                return [message]

            async def receive_message():
                self.sent.append((subnode, message := await link.receive_message()))
                return message

            tampered = InterceptedLink(link, record_outgoing)
            tampered.receive_message = receive_message
            return tampered

        return super().start_subnode(
            subnode, recording_wrapper, model_directory=self.directory.subnode_models, **settings
        )

    async def crash_in_aggregation(self, node, round):
        """Crash and restart `node` after the sum of `round` is computed and before it is checkpointed."""
        aggregate, reached = Federation.aggregate, asyncio.Event()

        def aggregate_with_crash(federation, request):
            if federation.server.round == round:
                reached.set()
                self.training.cancel() if node == "central" else self.manager._link.close()
            return aggregate(federation, request)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Federation, "aggregate", aggregate_with_crash)
            await reached.wait()
        await self.crash_node(node)
        getattr(self, f"start_{node}")()

    def list_uploads(self):
        return [
            (subnode, message) for subnode, message in self.received if isinstance(message.body, pb.LocalModelUpload)
        ]
