"""Converts models of different sizes to and from a common layout."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cache
from typing import TypeAlias

import numpy as np

from ai_mgmt_node.aggregation.aggregators import Aggregator
from cellfed_core.errors import CellfedError
from cellfed_core.protocol import pb
from cellfed_core.protocol.layout import PartLayout, Vector

Tensors: TypeAlias = Mapping[str, Vector]


def pad_or_crop(tensor: Vector, shape: tuple[int, ...]) -> Vector:
    """Return `tensor` zero-padded or cropped to `shape` at the end of each axis."""
    if tensor.shape == shape:
        return tensor
    overlap = tuple(slice(min(pair)) for pair in zip(tensor.shape, shape, strict=True))
    result = np.zeros(shape, tensor.dtype)
    result[overlap] = tensor[overlap]
    return result


@cache
def _build_resampling_matrix(new_size: int, old_size: int) -> Vector:
    """Return a (new_size, old_size) matrix that averages adjacent coordinates, or its pseudo-inverse to expand."""
    if new_size > old_size:
        return np.linalg.pinv(_build_resampling_matrix(old_size, new_size))
    bins = np.arange(old_size) * new_size // old_size == np.arange(new_size)[:, None]
    averaging: Vector = bins / bins.sum(axis=1, keepdims=True)
    return averaging


def compress_or_expand(tensor: Vector, shape: tuple[int, ...]) -> Vector:
    """Return `tensor` linearly resampled to `shape`, one axis at a time."""
    for axis, (old_size, new_size) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old_size != new_size:
            tensor = np.moveaxis(np.tensordot(_build_resampling_matrix(new_size, old_size), tensor, (1, axis)), 0, axis)
    return tensor


class Alignment:
    """One part's layout in each variant. The common size of an axis is the maximum (stretch) or minimum (compress).

    Compression drops detail that a larger variant needs, for example to separate adjacent classes. The common vector
    therefore also stores that variant's full-size tensors, which are averaged over that variant's subnodes only.
    """

    common: PartLayout

    def __init__(self, compress: bool) -> None:
        self._compress = compress
        self._resize_tensor = compress_or_expand if compress else pad_or_crop
        self.layouts: dict[str, PartLayout] = {}
        self._masks: dict[str, Vector] = {}

    def add_variant(self, variant: str, layout: PartLayout) -> Callable[[Vector], Vector]:
        """Register `layout` for `variant`; return a function that resizes a vector from the previous common layout."""
        previous = copy(self)
        self.layouts, self._masks = self.layouts | {variant: layout}, {}
        self.common = self._build_common_layout(layout)

        def resize_vector(vector: Vector) -> Vector:
            tensors = previous.common.get_tensor_views(vector)
            variant_tensors = {
                variant_id: previous._extract_variant_tensors(variant_id, tensors)
                for variant_id in previous._full_size_variants
            }
            return self._assemble_common_vector(tensors, variant_tensors)

        return resize_vector

    def require_alignable(self, layout: PartLayout) -> None:
        """Raise `CellfedError` unless `layout` has the registered variants' tensor names, dtypes and ranks."""

        def get_structure(layout: PartLayout) -> list[object]:
            return [(slot.name, slot.dtype, len(slot.shape), slot.buffer) for slot in layout.slots]

        if self.layouts and get_structure(layout) != get_structure(next(iter(self.layouts.values()))):
            raise CellfedError(
                "the model has other layers for these sizes, so it cannot be aligned; "
                "modules with different layers need a method that keeps them on the subnodes, such as fedproto"
            )

    def to_common_layout(self, variant: str, vector: Vector) -> Vector:
        """Convert `vector` from the layout of `variant` to the common layout."""
        if not self.has_gaps(variant):
            return vector
        tensors = self.layouts[variant].get_tensor_views(vector)
        return self._assemble_common_vector(tensors, {variant: tensors})

    def to_variant_layout(self, variant: str, vector: Vector) -> Vector:
        """Convert `vector` from the common layout to the layout of `variant`."""
        if not self.has_gaps(variant):
            return vector
        common_tensors = self.common.get_tensor_views(vector)
        return self.layouts[variant].flatten_tensors(self._extract_variant_tensors(variant, common_tensors))

    def get_coverage_mask(self, variant: str) -> Vector:
        """Return a boolean mask of the common coordinates that `variant` covers."""
        if variant not in self._masks:
            layout = self.layouts[variant]
            self._masks[variant] = self.to_common_layout(variant, np.ones(layout.size, layout.dtype)) != 0
        return self._masks[variant]

    def has_gaps(self, variant: str) -> bool:
        """Return whether `variant` is smaller than the common layout, which contains every variant's layout."""
        return self.layouts[variant].size < self.common.size

    def aggregate(
        self,
        aggregator: Aggregator,
        variants: Sequence[str],
        vectors: Sequence[Vector],
        weights: Vector,
        previous_vector: Vector,
    ) -> Vector:
        """Apply `aggregator` to each coordinate of `vectors`, over the subnodes whose variant covers it.

        `variants` and `weights` have one entry per vector. An uncovered coordinate keeps its value in
        `previous_vector`.
        """
        distinct_variants = sorted(set(variants))
        if not any(map(self.has_gaps, distinct_variants)):
            return aggregator(vectors, weights / weights.sum())
        result = previous_vector.copy()
        coverage = np.zeros(len(previous_vector), np.int64)
        for variant in distinct_variants:
            coverage = np.unique(2 * coverage + self.get_coverage_mask(variant), return_inverse=True)[1]
        for pattern in range(coverage.max() + 1):
            indices = np.flatnonzero(coverage == pattern)
            if contributors := [
                index for index, variant in enumerate(variants) if self.get_coverage_mask(variant)[indices[0]]
            ]:
                normalized_weights = weights[contributors] / weights[contributors].sum()
                result[indices] = aggregator([vectors[index][indices] for index in contributors], normalized_weights)
        if not self._compress:
            return result
        # project the full-size tensors onto the shared ones to prevent drift
        tensors = self.common.get_tensor_views(result)
        return self._assemble_common_vector(
            tensors, {variant: self._extract_variant_tensors(variant, tensors) for variant in self._full_size_variants}
        )

    @property
    def _full_size_variants(self) -> list[str]:
        """The variants that may have full-size tensors in the common vector."""
        return sorted(self.layouts) if self._compress else []

    def _build_common_layout(self, any_layout: PartLayout) -> PartLayout:
        specs, select_size = [], min if self._compress else max
        for slot_index, spec in enumerate(any_layout.tensors.tensors):
            shapes = {variant: layout.slots[slot_index].shape for variant, layout in self.layouts.items()}
            common_shape = tuple(map(select_size, zip(*shapes.values(), strict=True)))
            shapes_by_name = {spec.name: common_shape}
            shapes_by_name |= {
                _format_full_tensor_name(spec.name, variant_id): shapes[variant_id]
                for variant_id in self._full_size_variants
                if shapes[variant_id] != common_shape
            }
            specs += [
                pb.TensorSpec(name=name, dtype=spec.dtype, shape=shape, buffer=spec.buffer)
                for name, shape in shapes_by_name.items()
            ]
        return PartLayout(pb.TensorList(tensors=specs))

    def _assemble_common_vector(self, shared_tensors: Tensors, tensors_by_variant: Mapping[str, Tensors]) -> Vector:
        """Build a common vector from tensors of any size. Other variants' full-size tensors are zero."""
        vector = np.zeros(self.common.size, self.common.dtype)
        views = self.common.get_tensor_views(vector)
        for slot in next(iter(self.layouts.values())).slots:
            views[slot.name][...] = self._resize_tensor(shared_tensors[slot.name], views[slot.name].shape)
            for variant, tensors in tensors_by_variant.items():
                if (name := _format_full_tensor_name(slot.name, variant)) in views:
                    views[name][...] = tensors[slot.name]
        return vector

    def _extract_variant_tensors(self, variant: str, common: Tensors) -> Tensors:
        tensors = {}
        for slot in self.layouts[variant].slots:
            shared_tensor, full_tensor = common[slot.name], common.get(_format_full_tensor_name(slot.name, variant))
            if full_tensor is None:
                tensors[slot.name] = self._resize_tensor(shared_tensor, slot.shape)
            elif slot.buffer:  # correcting a variance could make it negative
                tensors[slot.name] = full_tensor
            else:  # apply the minimum-norm correction that makes `full_tensor` compress to `shared_tensor`
                shared_change = shared_tensor - self._resize_tensor(full_tensor, shared_tensor.shape)
                tensors[slot.name] = full_tensor + self._resize_tensor(shared_change, slot.shape)
        return tensors


def _format_full_tensor_name(tensor_name: str, variant: str) -> str:
    return f"{tensor_name} of {variant}"
