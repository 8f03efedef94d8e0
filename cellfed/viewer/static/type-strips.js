// Each subnode's model type at the end of each round, as `cellfed explain` reports it.

import { computeRowLayout, createLinearScale, renderFigure, renderTooltip, renderXAxis, wrapInLink } from "./chart.js";
import { MODEL_TYPES } from "./curves.js";
import { createSvg, renderLegend, renderNote } from "./dom.js";

const getValueAtRound = (changes, round) => changes.findLast(([from]) => from <= round)?.[1];

function computeTypeSpans({ types, membership }, lastRound) {
  const rounds = [...types, ...membership].map(([round]) => Math.max(round, 1)).filter((round) => round <= lastRound);
  const startRounds = [...new Set(rounds)].sort((a, b) => a - b);
  return startRounds
    .map((from, index) => ({
      from,
      to: (startRounds[index + 1] ?? lastRound + 1) - 1,
      type: getValueAtRound(types, from),
      isAbsent: !getValueAtRound(membership, from),
    }))
    .filter(({ type }) => type);
}

/** Render one strip per entry of `histories`, `width` pixels wide, for rounds 1 to `lastRound`. */
export function renderTypeStrips(width, { histories, selectedSubnode, lastRound }, { buildExplainUrl }) {
  const spansBySubnode = histories.map((history) => computeTypeSpans(history, lastRound));
  if (!spansBySubnode.flat().length) return renderNote("No subnode has been told its type yet.");
  const rows = computeRowLayout(
    histories.map(({ subnode }) => subnode),
    width,
    300,
    22,
  );
  const x = createLinearScale([0.5, lastRound + 0.5], [rows.left, width - 10], 1);
  function renderStrip({ subnode, turning_points: events }, index) {
    const y = 4 + index * rows.pitch;
    const computeBounds = (from, to) => ({
      x: x(from - 0.5),
      width: x(to + 1) - x(from),
      y: y + rows.gap / 2,
      height: rows.pitch - rows.gap,
    });
    const renderSpan = ({ from, to, type, isAbsent }) =>
      wrapInLink(
        buildExplainUrl?.(subnode, from),
        renderTooltip(`${subnode}: ${type}${isAbsent ? " and away" : ""} in rounds ${from} to ${to}`),
        createSvg("rect", {
          class: `${MODEL_TYPES.includes(type) ? type : "unchosen"} ${isAbsent ? "away" : ""}`,
          ...computeBounds(from, to),
        }),
      );
    const renderMoveMarker = ({ round, message }) =>
      message === "Moved" &&
      createSvg("text", { class: "glyph middle inert", x: x(round - 0.5), y: y + rows.pitch / 2 + 4 }, "▼");
    const selectionOutline =
      subnode === selectedSubnode && createSvg("rect", { class: "frame inert", ...computeBounds(1, lastRound) });
    return [
      rows.renderLabel(index, y),
      spansBySubnode[index].map(renderSpan),
      events.map(renderMoveMarker),
      selectionOutline,
    ];
  }
  const usedTypes = MODEL_TYPES.filter((kind) => spansBySubnode.flat().some(({ type }) => type === kind));
  const absentLegendEntries = spansBySubnode.flat().some(({ isAbsent }) => isAbsent)
    ? [["global away", "pale: away or still attaching"]]
    : [];
  return [
    renderLegend([...usedTypes.map((type) => [type, type]), ...absentLegendEntries]),
    renderFigure(
      "Type by round",
      width,
      rows.height + 38,
      renderXAxis(x, 4, rows.height + 4, "round"),
      histories.map(renderStrip),
    ),
  ];
}
