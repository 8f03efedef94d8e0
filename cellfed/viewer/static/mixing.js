// A heat map of the mixing weights: each source model's contribution to each individualized model.

import { computeRowLayout, renderFigure, renderTooltip } from "./chart.js";
import { createSvg, renderNote } from "./dom.js";
import { abbreviateNames, formatPercent } from "./format.js";

/** Render `width` pixels wide, with a row for each of `mixes` and a column for each of `sources`. */
export function renderHeatMap(width, { sources, mixes, round, asked: requestedRound }) {
  const labels = abbreviateNames(sources, 14);
  const rows = computeRowLayout(
    mixes.map(({ owner }) => owner),
    width,
    260,
    30,
  );
  const pitch = Math.min(56, (width - rows.left - 10) / sources.length);
  const columns = new Map(sources.map((name, index) => [name, rows.left + index * pitch]));
  const renderRow = ({ owner, weights }, index) => {
    const y = 4 + index * rows.pitch;
    const renderCell = ([name, weight]) => [
      createSvg(
        "rect",
        // The square root keeps small weights visible next to the owner's weight.
        {
          class: "individualized",
          x: columns.get(name),
          y,
          width: pitch,
          height: rows.pitch,
          "fill-opacity": Math.sqrt(weight),
        },
        renderTooltip(`${formatPercent(weight)} of ${owner}'s model is from ${name}`),
      ),
      pitch > 24 &&
        rows.hasAllLabels &&
        weight >= 0.005 &&
        createSvg(
          "text",
          {
            class: `weight middle ${weight > 0.4 ? "heavy" : ""}`,
            x: columns.get(name) + pitch / 2,
            y: y + rows.pitch / 2 + 4,
          },
          Math.round(weight * 100),
        ),
    ];
    return [rows.renderLabel(index, y), weights.map(renderCell)];
  };
  const renderColumnHeading = (name, index) =>
    index % Math.ceil(20 / pitch) === 0 &&
    createSvg(
      "text",
      {
        class: "name end",
        transform: `translate(${columns.get(name) + pitch / 2 + 3} ${rows.height + 14}) rotate(-45)`,
      },
      labels.get(name),
    );
  const bottomMargin = 24 + 4.8 * Math.min(14, Math.max(...sources.map((name) => name.length)));
  return [
    requestedRound !== null && requestedRound !== round && renderNote(`No mix was sent in round ${requestedRound}.`),
    renderNote(
      `Each row is an individualized model sent in round ${round}; its columns say whose models went into it, in percent.`,
    ),
    renderFigure(
      "Mixing weights",
      width,
      rows.height + bottomMargin,
      createSvg("rect", { class: "waiting", x: rows.left, y: 4, width: pitch * sources.length, height: rows.height }),
      mixes.map(renderRow),
      sources.map(renderColumnHeading),
    ),
  ];
}
