"""The default positioning model: the position is the softmax-weighted mean of learned anchor points.

Distant positions can have similar fingerprints, for which plain regression predicts a point between them. Here the
layers only have to classify anchor points, much like a nearest-neighbour search.
"""

from itertools import pairwise

from torch import Tensor, nn

from cellfed_core.models import Shape, models

ANCHOR_COUNT = 128
# A row with this many inputs is a scan of many transmitters, any of which may be missing, with unknown gain.
MIN_WIDE_INPUT_COUNT = 100
INPUT_DROPOUT = 0.2
# A larger scale reduces accuracy, through gradient noise in the shift.
SHIFT_SCALE = 0.03


class AnchorMeanHead(nn.Module):
    """Maps a score per anchor point, followed by a shift per coordinate, to a position.

    Few anchors are initialized near the edge of a site. The softmax can saturate on them and pass no gradient, so that
    predictions for a whole area collapse to a line or a point. The shift still passes a gradient, and can extend beyond
    the anchors.
    """

    def __init__(self, coordinate_count: int) -> None:
        super().__init__()
        self.places = nn.Linear(ANCHOR_COUNT, coordinate_count, bias=False)
        nn.init.normal_(self.places.weight)  # Matches the distribution of the scaled positions.

    def forward(self, values: Tensor) -> Tensor:
        scores, shift = values.split([ANCHOR_COUNT, self.places.out_features], dim=-1)
        mean: Tensor = self.places(scores.softmax(dim=-1))
        return mean.add(shift, alpha=SHIFT_SCALE)


@models
def places(shape: Shape) -> nn.Module:
    """Build the anchor-point model for `shape`."""
    layers: list[nn.Module] = [nn.Flatten()] * (len(shape.input_shape) > 1)
    if shape.inputs >= MIN_WIDE_INPUT_COUNT:
        layers += [nn.Dropout(INPUT_DROPOUT), nn.LayerNorm(shape.inputs, elementwise_affine=False)]
    widths = [shape.inputs, *shape.parameters.hidden]
    for input_width, output_width in pairwise(widths):
        layers += [nn.Linear(input_width, output_width), nn.LayerNorm(output_width), nn.GELU()]
    head = AnchorMeanHead(shape.outputs)
    return nn.Sequential(*layers, nn.Linear(widths[-1], ANCHOR_COUNT + shape.outputs), head)
