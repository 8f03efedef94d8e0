"""One row of zeros for each subnode, for runs that only time the transport."""

import numpy as np

from cellfed_core.data.datasets.generators import GeneratorSpec, SiteParameters
from cellfed_core.data.shard import Rows


def _generate_rows(site: SiteParameters, _: np.random.Generator) -> Rows:
    return Rows(np.zeros((site.row_count, 1)), np.zeros((site.row_count, 1)))


GENERATOR_SPEC = GeneratorSpec(
    _generate_rows,
    ("anywhere",),
    row_count=1,
    snr_db=0.0,
    feature_names=("x",),
    target_names=("y",),
    initial_subnode_count=8,
)
