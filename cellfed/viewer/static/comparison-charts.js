// The charts that compare runs. Each entry's band spans the values of its seeds.

import { computeExtent, createMetricChart, renderTooltip } from "./chart.js";
import { createHtml, createSvg, renderNote } from "./dom.js";

const COLOR_COUNT = 8;
const REFERENCE_DASHES = ["7 4", "1 4", "9 4 1 4", "3 5", "16 4", "9 4 1 4 1 4"];
const LETTER_HEIGHT_PX = 11;

/** Return the CSS classes of series `index`. After COLOR_COUNT series, the colours repeat with other dashes. */
export const getSeriesClass = (index) => `series-${index % COLOR_COUNT} stroke-${Math.floor(index / COLOR_COUNT) % 3}`;
const getReferenceStyle = (index) => ({ strokeDasharray: REFERENCE_DASHES[index], strokeWidth: 1.2 });
const getReferenceLetter = (index) => String.fromCharCode("A".charCodeAt(0) + index);

/** Return a short line with `className` and `style`, for a legend. */
export const renderLineSample = (className, style) =>
  createSvg(
    "svg",
    { class: `chart sample ${className}`, width: 30, height: 10 },
    createSvg("path", { class: "curve", d: "M1,5H29", style }),
  );

/** Return the line sample, letter and name of the reference line at `index`. */
export const renderReferenceLabel = ({ name }, index) => [
  renderLineSample("", getReferenceStyle(index)),
  createHtml("b", {}, getReferenceLetter(index)),
  ` ${name}`,
];

// Each line ends in its letter. The letters of close lines are moved apart, and connected to their lines.
function renderReferenceLines(references, x, y) {
  const lines = references.map(({ name, mean }, index) => ({ name, index, top: y(mean) }));
  let letterY = Infinity;
  return lines
    .sort((a, b) => b.top - a.top)
    .map(({ name, index, top }) => {
      letterY = Math.min(top, letterY - LETTER_HEIGHT_PX);
      return createSvg(
        "g",
        { "aria-label": name },
        renderTooltip(name),
        createSvg("path", { class: "curve", d: `M${x.start},${top}H${x.end}`, style: getReferenceStyle(index) }),
        createSvg("path", { class: "curve", d: `M${x.end},${top}l14,${letterY - top}`, style: { strokeWidth: 0.5 } }),
        createSvg("text", { class: "final", x: x.end + 17, y: letterY + 4 }, getReferenceLetter(index)),
      );
    });
}

/** Render the `metric` of `entries` against `column` of rounds.csv, `width` pixels wide, with the axis `title`. */
export function renderBandChart(width, { metric, entries, references }, column, title) {
  const rows = entries.flatMap(({ bands }) => bands[column]);
  const values = rows.flatMap((row) => row.slice(1));
  if (!values.some(Number.isFinite)) return renderNote("Nothing has been measured.");
  const axis = {
    domain: [0, computeExtent(rows.map(([xValue]) => xValue))[1]],
    title,
    minStep: column === "round" ? 1 : 0,
  };
  const { x, y, renderChart } = createMetricChart(
    width,
    metric,
    [...values, ...references.map(({ mean }) => mean)],
    axis,
  );
  function renderSeries({ name, label, index, bands }) {
    const finiteRows = bands[column].filter((row) => row.every(Number.isFinite));
    const formatPoints = (rows, columnIndex) =>
      rows.map((row) => `${x(row[0]).toFixed(1)},${y(row[columnIndex]).toFixed(1)}`).join(" ");
    return createSvg(
      "g",
      { class: `own ${getSeriesClass(index)}`, "aria-label": name },
      renderTooltip(name),
      createSvg("polygon", {
        class: "band inert",
        points: `${formatPoints(finiteRows, 2)} ${formatPoints(finiteRows.toReversed(), 3)}`,
      }),
      // Repeat the first point, so that a series with one point is rendered as a dot.
      createSvg("polyline", { class: "curve", points: formatPoints([...finiteRows.slice(0, 1), ...finiteRows], 1) }),
      createSvg("text", { class: "caption end", x: width, y: 10 }, label),
    );
  }
  const legend = [
    entries.map(({ label, name, index }) =>
      createHtml("span", { title: name }, renderLineSample(getSeriesClass(index)), label),
    ),
    references.map((reference, index) => createHtml("span", {}, renderReferenceLabel(reference, index))),
  ];
  return [
    createHtml("p", { class: "legend" }, legend),
    renderChart(`Runs by ${column}`, renderReferenceLines(references, x, y), entries.map(renderSeries)),
  ];
}
