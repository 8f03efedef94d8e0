"""Property tests of alignment with random sizes and weights, through the management node's entry points."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ai_mgmt_node.federation.checkpoint import build_snapshot, restore_snapshot
from ai_mgmt_node.federation.method_runner import Federation
from ai_mgmt_node.models.alignment import Alignment, compress_or_expand
from ai_mgmt_node.models.variants import decode_initial_vectors
from cellfed_core.config.loading import build_scenario
from cellfed_core.errors import CellfedError
from cellfed_core.models.network import Network
from cellfed_core.protocol import pb
from cellfed_core.protocol.codec import VersionedVector, decode, encode
from cellfed_core.protocol.layout import PartLayout

WHOLE = pb.PART_WHOLE
seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)
size = st.tuples(st.integers(1, 7), st.integers(1, 5))
sizes = st.lists(size, min_size=2, max_size=4, unique=True)
seeds = st.integers(0, 2**32)
parametrize_alignment_mode = pytest.mark.parametrize("alignment_mode", ["stretch", "compress"])


def build_two_layer_layout(inputs, outputs, hidden=3):
    shapes = {"in": [hidden, inputs], "middle": [hidden], "out": [outputs, hidden]}
    return PartLayout(
        pb.TensorList(
            tensors=[pb.TensorSpec(name=name, dtype="float32", shape=shape) for name, shape in shapes.items()]
        )
    )


def build_alignment(layouts, mode="stretch"):
    alignment = Alignment(compress=mode == "compress")
    for variant, layout in layouts.items():
        alignment.add_variant(variant, layout)
    return alignment


class FederationHarness:
    """A federation, and the models that the subnodes of each size have cached from its deliveries."""

    def __init__(self, sizes, seed, mode="stretch", **overrides):
        scenario_overrides = {"model.alignment": mode, "federation.method": "fedavg", **overrides}
        self.scenario, self.rng = build_scenario({"data": {}}, scenario_overrides), np.random.default_rng(seed)
        self.federation, self.layouts, self.cached_models = Federation(self.scenario), {}, {}
        for variant_size in sizes:
            self.add_variant(variant_size)

    def add_variant(self, size):
        layout = self.layouts[str(size)] = build_two_layer_layout(*size)
        initial = encode(layout, pb.UploadForm(part=WHOLE), self.sample_noise(layout.size))
        model = pb.InitialModel(parts=[initial.header])
        self.federation.add_variant(str(size), model, decode_initial_vectors(model, initial.data))

    def sample_noise(self, count):
        return self.rng.uniform(-1, 1, count).astype(np.float32)

    def get_model(self, size):
        alignment = self.federation.variants.alignments[WHOLE]
        return alignment.to_variant_layout(str(size), self.federation.server.model.vectors[WHOLE])

    def get_tensors(self, size):
        return self.layouts[str(size)].get_tensor_views(self.get_model(size))

    def deliver_model(self, size, subnode=None):
        variant, version = str(size), self.federation.version
        subnode = subnode or variant
        recipient = pb.Recipient(subnode=subnode, variant=variant, as_global=True)
        for route in self.federation.plan_deliveries(pb.ModelRequest(recipients=[recipient]))[1]:
            vector = decode(self.layouts[variant], route.encoded, self.cached_models.get(subnode))
            self.cached_models[subnode] = VersionedVector(version, vector)
            return route.encoded.header

    def run_round(self, sizes, rows=None):
        """Upload a randomly perturbed model for each of `sizes`, aggregate, and return the uploads."""
        uploads, rows = [], rows or [1] * len(sizes)
        for index, (size, count) in enumerate(zip(sizes, rows, strict=True)):
            subnode = f"{size}{sizes[:index].count(size) or ''}"
            self.deliver_model(size, subnode)
            start = self.cached_models[subnode].vector
            uploads.append(start + 0.1 * self.sample_noise(len(start)))
            header, data = encode(self.layouts[str(size)], pb.UploadForm(part=WHOLE), uploads[-1])
            upload = pb.LocalModelUpload(sample_count=count, parts=[header])
            self.federation.accept_upload(pb.LocalModelRelay(subnode=subnode, variant=str(size), upload=upload), data)
        result = self.federation.aggregate(pb.AggregationRequest())
        assert result.aggregated and not result.rejected
        return uploads


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-6)


@parametrize_alignment_mode
@seeded
@given(sizes=sizes, seed=seeds)
def test_aligning_and_restricting_returns_the_model_unchanged(alignment_mode, sizes, seed):
    alignment = build_alignment(
        {str(variant_size): build_two_layer_layout(*variant_size) for variant_size in sizes}, alignment_mode
    )
    for variant, layout in alignment.layouts.items():
        model = np.random.default_rng(seed).uniform(-1, 1, layout.size).astype(np.float32)
        restored = alignment.to_variant_layout(variant, alignment.to_common_layout(variant, model))
        np.testing.assert_allclose(restored, model, rtol=0, atol=0 if alignment_mode == "stretch" else 1e-6)


def test_a_model_in_the_common_layout_is_not_copied():
    alignment = build_alignment({"small": build_two_layer_layout(2, 2), "large": build_two_layer_layout(4, 3)})
    model = np.ones(alignment.common.size, np.float32)
    assert alignment.to_common_layout("large", model) is alignment.to_variant_layout("large", model) is model


@seeded
@given(size=size, extra=size, seed=seeds)
def test_a_stretched_policy_ignores_its_additional_inputs(size, extra, seed):
    (inputs, outputs), larger = size, np.add(size, extra)
    small, large = (
        Network(
            pb.Blueprint(
                structure="policy", parameters_json='{"hidden": [5]}', input_shape=[input_count], outputs=output_count
            )
        )
        for input_count, output_count in (size, larger)
    )
    alignment, rng = (
        build_alignment({"small": small.layout[WHOLE], "large": large.layout[WHOLE]}),
        np.random.default_rng(seed),
    )
    weights = rng.standard_normal(small.layout[WHOLE].size, np.float32)
    small.load_weights({WHOLE: weights})
    large.load_weights({WHOLE: alignment.to_common_layout("small", weights)})
    # Use float64, since the summation order may differ for a longer input.
    observations, original, stretched = torch.tensor(rng.normal(size=(9, larger[0]))), small.module, large.module
    with torch.no_grad():
        actions = stretched.double()(observations)
        torch.testing.assert_close(
            actions[:, :outputs], original.double()(observations[:, :inputs]), rtol=0, atol=1e-12
        )
        torch.testing.assert_close(
            stretched.critic(observations), original.critic(observations[:, :inputs]), rtol=0, atol=1e-12
        )
    assert not actions[:, outputs:].any()


@parametrize_alignment_mode
@seeded
@given(size=size, rows=st.lists(st.integers(1, 50), min_size=2, max_size=5), seed=seeds)
def test_equal_sizes_without_decay_give_the_plain_average(alignment_mode, size, rows, seed):
    harness = FederationHarness([size], seed, alignment_mode)
    uploads = harness.run_round([size] * len(rows), rows)
    assert_close(harness.get_model(size), np.average(uploads, axis=0, weights=rows))


@seeded
@given(sizes=sizes, decay=st.sampled_from([0.0, 0.3, 0.9]), seed=seeds)
def test_a_stretched_weight_is_averaged_over_covering_variants_with_decay(sizes, decay, seed):
    harness, rows = FederationHarness(sizes, seed, **{"federation.decay": decay}), list(range(1, len(sizes) + 1))
    before = {variant_size: harness.get_tensors(variant_size) for variant_size in sizes}
    uploads = [
        build_two_layer_layout(*variant_size).get_tensor_views(vector)
        for variant_size, vector in zip(sizes, harness.run_round(sizes, rows), strict=True)
    ]
    for variant_size in sizes:
        for name, tensor in harness.get_tensors(variant_size).items():
            for index in np.ndindex(tensor.shape):
                contributors = [
                    upload_index
                    for upload_index, upload in enumerate(uploads)
                    if np.less(index, upload[name].shape).all()
                ]
                mean = np.average(
                    [uploads[upload_index][name][index] for upload_index in contributors],
                    weights=[rows[upload_index] for upload_index in contributors],
                )
                assert tensor[index] == pytest.approx(
                    decay * before[variant_size][name][index] + (1 - decay) * mean, abs=2e-6
                )


def test_weights_that_no_upload_covers_are_unchanged():
    harness = FederationHarness([(2, 2), (4, 2)], seed=0)
    before = harness.get_tensors((4, 2))["in"]
    harness.run_round([(2, 2)])
    changed = harness.get_tensors((4, 2))["in"] != before
    assert changed[:, :2].all() and not changed[:, 2:].any()


def test_compressing_averages_neighbours_and_expanding_repeats_them():
    assert_close(compress_or_expand(np.array([1.0, 3, 5, 9]), (2,)), [2, 7])
    assert_close(compress_or_expand(np.array([2.0, 7]), (4,)), [2, 2, 7, 7])


@seeded
@given(sizes=sizes, seed=seeds)
def test_compressed_models_share_their_mean_and_each_size_keeps_its_detail(sizes, seed):
    harness, smallest_layout = (
        FederationHarness(sizes, seed, "compress"),
        build_two_layer_layout(*np.min(sizes, axis=0)),
    )
    harness.run_round(sizes)
    uploads = [
        build_two_layer_layout(*variant_size).get_tensor_views(vector)
        for variant_size, vector in zip(sizes, harness.run_round(sizes), strict=True)
    ]
    for name, _, shape, *_ in smallest_layout.slots:
        mean = np.mean([compress_or_expand(upload[name], shape) for upload in uploads], axis=0)
        for variant_size, upload in zip(sizes, uploads, strict=True):
            detail = upload[name] - compress_or_expand(compress_or_expand(upload[name], shape), upload[name].shape)
            assert_close(harness.get_tensors(variant_size)[name], compress_or_expand(mean, detail.shape) + detail)


@parametrize_alignment_mode
@seeded
@given(sizes=sizes, seed=seeds)
def test_residuals_rebuild_the_model_that_the_management_node_holds(alignment_mode, sizes, seed):
    *initial_sizes, newcomer = sizes
    harness = FederationHarness(
        initial_sizes, seed, alignment_mode, **{"downlink.form": "difference", "federation.decay": 0.2}
    )
    for version, active_sizes in enumerate([initial_sizes, initial_sizes, sizes, sizes]):
        if version == 2:
            harness.add_variant(newcomer)
        harness.run_round(active_sizes)
        for variant_size in active_sizes:
            header = harness.deliver_model(variant_size)
            assert header.HasField("base_version") and header.base_version == version
            assert_close(harness.cached_models[str(variant_size)].vector, harness.get_model(variant_size))


@parametrize_alignment_mode
@seeded
@given(sizes=sizes, seed=seeds)
def test_a_larger_newcomer_changes_no_members_model(alignment_mode, sizes, seed):
    harness = FederationHarness(sizes, seed, alignment_mode)
    harness.run_round(sizes)
    before = [harness.get_model(variant_size) for variant_size in sizes]
    harness.add_variant((9, 6))
    for variant_size, model in zip(sizes, before, strict=True):
        assert_close(harness.get_model(variant_size), model)
    assert_close(harness.get_tensors((9, 6))["middle"], harness.get_tensors(sizes[0])["middle"])


def test_a_smaller_new_variant_preserves_the_full_size_tensors():
    harness = FederationHarness([(6, 4)], seed=0, mode="compress")
    before = harness.get_model((6, 4))
    harness.add_variant((3, 2))
    assert_close(harness.get_model((6, 4)), before)
    assert_close(harness.get_tensors((3, 2))["out"], compress_or_expand(harness.get_tensors((6, 4))["out"], (2, 3)))


@parametrize_alignment_mode
def test_a_checkpoint_restores_the_model_of_every_size(alignment_mode):
    sizes = [(5, 2), (3, 4), (4, 3)]
    harness = FederationHarness(sizes, seed=0, mode=alignment_mode)
    harness.run_round(sizes)
    before = [harness.get_model(variant_size) for variant_size in sizes]
    snapshot, harness.federation = build_snapshot(harness.federation), Federation(harness.scenario)
    restore_snapshot(harness.federation, snapshot)
    for variant_size, model in zip(sizes, before, strict=True):
        np.testing.assert_array_equal(harness.get_model(variant_size), model)


def test_mismatched_layers_cannot_be_aligned():
    one_layer = PartLayout(pb.TensorList(tensors=build_two_layer_layout(2, 2).tensors.tensors[:1]))
    with pytest.raises(CellfedError, match="other layers"):
        build_alignment({"two": build_two_layer_layout(2, 2)}).require_alignable(one_layer)
