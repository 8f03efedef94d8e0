// Each subnode's metric curve, and the event list of the selected subnode. A value is plotted at the stage in which it
// was measured: a round, or lastRound + 1 for the final models. It stays constant until the next measurement, as it
// does in the mean.

import { createMetricChart, renderTooltip, wrapInLink } from "./chart.js";
import { createHtml, createSvg, renderLegend, renderNote, renderTruncatedList } from "./dom.js";
import { abbreviateNames, formatCount, formatMetricValue, formatNumber } from "./format.js";

export const MODEL_TYPES = ["global", "individualized", "local"];
const EVENT_GLYPHS = {
  Moved: "▼",
  AnomalyReport: "!",
  TypeDecision: "◆",
  Left: "×",
  Returned: "+",
  Rejected: "−",
  Handover: "»",
  DriftReport: "≈",
  ActivationReport: "↩",
};
const MAX_LISTED_EVENTS = 12;
// The remaining series colours are reserved for the model types and the worst subnode.
const getReferenceClass = (index) => `reference series-${[2, 3, 5, 6][index % 4]}`;

// Return the SVG path data of a step curve, by model type. A zero-length path is rendered as a dot.
function buildStepPaths(points, x, y, lastStage) {
  const paths = new Map();
  points.forEach(([stage, value, type = ""], index) => {
    if (value === null) return;
    const [previousValue, nextStage] = [points[index - 1]?.[1] ?? value, points[index + 1]?.[0] ?? lastStage];
    const step = `M${x(stage).toFixed(1)},${y(previousValue).toFixed(1)}V${y(value).toFixed(1)}H${x(nextStage).toFixed(1)}`;
    paths.set(type, (paths.get(type) ?? "") + step);
  });
  return paths;
}

function interpolateAt(values, index) {
  const [lowerValue, upperValue] = [values[Math.floor(index)], values[Math.ceil(index)] ?? values.at(-1)];
  return index < 0 ? 0 : lowerValue + (upperValue - lowerValue) * (index % 1);
}

// Return the points from `firstStage` to `lastStage`, starting with the value in effect at `firstStage`.
function clipPoints(points, firstStage, lastStage) {
  const initialPoint = points.findLast(([stage]) => stage <= firstStage);
  return [
    ...(initialPoint ? [[firstStage, ...initialPoint.slice(1)]] : []),
    ...points.filter(([stage]) => stage > firstStage && stage <= lastStage),
  ];
}

/**
 * Render the curves of `chart`, `width` pixels wide, for the round range `zoom`. With `startTimes` (seconds, by
 * stage), the x axis is emulated time.
 */
export function renderCurves(
  width,
  { chart, histories, selectedSubnode, lastRound, zoom, startTimes },
  { selectSubnode, buildExplainUrl },
) {
  const { metric } = chart;
  const lastStage = Math.min(chart.mean.at(-1)?.[0] ?? 0, startTimes?.length ?? Infinity, zoom[1]);
  const firstStage = Math.max(0, Math.min(zoom[0], lastStage - 1));
  const clipToZoom = (points) => clipPoints(points, firstStage, lastStage);
  const [mean, worst] = [clipToZoom(chart.mean), clipToZoom(chart.worst)];
  const subnodeCurves = chart.curves.map(({ subnode, points }) => ({ subnode, points: clipToZoom(points) }));
  const references = chart.references.map(({ words: description, points }) => ({
    words: description,
    points: clipToZoom(points),
  }));
  const values = [mean, worst, ...[...subnodeCurves, ...references].map(({ points }) => points)]
    .flat()
    .map(([, value]) => value);
  if (!values.some(Number.isFinite))
    return renderNote(mean.length ? "No value was finite." : "Nothing has been measured yet.");
  if (startTimes && !startTimes[lastStage - 1]) return renderNote("No emulated time has passed yet.");

  const timeAxis = startTimes && {
    domain: [interpolateAt(startTimes, firstStage - 1), startTimes[lastStage - 1]],
    title: "emulated time (s)",
  };
  const formatStage = (stage) => (stage > lastRound ? "end" : stage);
  const roundAxis = {
    domain: [firstStage, lastStage + 0.6],
    title: "round in which it was measured",
    minStep: 1,
    formatTick: formatStage,
  };
  const { x: xScale, y, renderChart } = createMetricChart(width, metric, values, timeAxis ?? roundAxis);
  const x = (stage) => xScale(startTimes ? interpolateAt(startTimes, Math.min(stage, lastStage) - 1) : stage);
  const renderLine = (kind, points) =>
    [...buildStepPaths(points, x, y, lastStage + 0.6)].map(([type, pathData]) =>
      createSvg("path", { class: `curve ${kind} ${MODEL_TYPES.includes(type) ? type : ""}`, d: pathData }),
    );

  const labels = abbreviateNames(
    subnodeCurves.map(({ subnode }) => subnode),
    24,
  );
  function renderSubnodeCurve({ subnode, points }) {
    const className =
      subnode === selectedSubnode
        ? "picked"
        : selectedSubnode
          ? "faint grey"
          : subnodeCurves.length > 32
            ? "faint"
            : "";
    const latestValueLabel = `${labels.get(subnode)}: ${formatMetricValue(points.findLast(([, value]) => value !== null)?.[1], metric)}`;
    return createSvg(
      "g",
      {
        class: `own ${className}`,
        "aria-label": subnode,
        onclick: () => selectSubnode(subnode === selectedSubnode ? null : subnode),
      },
      renderLine(
        "target",
        points.map(([stage, value]) => [stage, value]),
      ),
      renderLine("one", points),
      createSvg("text", { class: "caption end", x: width, y: 10 }, latestValueLabel),
    );
  }

  function renderMarker(subnode, { stage, round, after_measuring: isAfterMeasurement, message, text }, index, events) {
    const coincidentEvents = events
      .slice(0, index)
      .filter((otherEvent) => otherEvent.stage === stage && otherEvent.after_measuring === isAfterMeasurement);
    const markerX = x(stage + (isAfterMeasurement ? 0.2 : -0.45) + 0.1 * Math.min(3, coincidentEvents.length));
    // Alternate the glyphs over three rows, so that events of adjacent rounds do not overlap.
    const top = y.end + 8 + (index % 3) * 12;
    return wrapInLink(
      buildExplainUrl?.(subnode, round),
      renderTooltip(`${subnode}, round ${round}. ${text}`),
      createSvg("line", { class: `marker ${message}`, x1: markerX, x2: markerX, y1: top + 2, y2: y.start }),
      createSvg("text", { class: "glyph middle", x: markerX, y: top }, EVENT_GLYPHS[message] ?? "•"),
    );
  }
  const markers = histories
    .filter(({ subnode }) => !selectedSubnode || subnode === selectedSubnode)
    .map(({ subnode, turning_points: points }) =>
      points
        .filter(
          ({ stage, message }) => stage > firstStage && stage <= lastStage && (selectedSubnode || message === "Moved"),
        )
        .map((...point) => renderMarker(subnode, ...point)),
    );

  const types = MODEL_TYPES.filter((type) =>
    subnodeCurves.some(({ points }) => points.some((point) => point[2] === type)),
  );
  const finalMean = mean.at(-1)?.[1];
  return [
    renderLegend([
      ["mean", chart.mean_label ?? "mean"],
      ...(worst.length ? [["worst", "worst"]] : []),
      ...types.map((type) => [type, `${selectedSubnode ? labels.get(selectedSubnode) : "a subnode"} while ${type}`]),
      ...references.map(({ words: description }, index) => [
        getReferenceClass(index),
        description.replace(`${metric.words} of `, ""),
      ]),
      ...(!selectedSubnode && markers.flat().length ? [["none", `${EVENT_GLYPHS.Moved} a move`]] : []),
    ]),
    renderChart(
      `Metric by ${startTimes ? "time" : "round"}`,
      subnodeCurves.filter(({ subnode }) => subnode !== selectedSubnode).map(renderSubnodeCurve),
      renderLine("worst", worst),
      references.map(({ points }, index) => renderLine(getReferenceClass(index), points)),
      renderLine("mean", mean),
      subnodeCurves.filter(({ subnode }) => subnode === selectedSubnode).map(renderSubnodeCurve),
      markers,
      Number.isFinite(finalMean) &&
        createSvg("text", { class: "final", x: xScale.end + 5, y: y(finalMean) + 4 }, formatNumber(finalMean)),
    ),
  ];
}

/** Render the events of `selectedSubnode` from `histories`, each with the next measurement in `chart`. */
export function renderEventList({ chart, histories, selectedSubnode, lastRound }, { buildExplainUrl, setZoomRange }) {
  const events = histories.find(({ subnode }) => subnode === selectedSubnode)?.turning_points ?? [];
  const points =
    chart.curves.find(({ subnode }) => subnode === selectedSubnode)?.points.filter(([, value]) => value !== null) ?? [];
  if (!events.length)
    return renderNote(`It never moved, left or switched its type in ${formatCount(lastRound, "round")}.`);
  function renderEvent({ stage, round, after_measuring: isAfterMeasurement, message, text }) {
    const index = points.findIndex(([pointStage]) => pointStage >= stage + isAfterMeasurement);
    const [previousPoint, nextPoint] = [
      points[index - 1],
      ["Moved", "TypeDecision", "Handover"].includes(message) && points[index],
    ];
    const formatStage = (pointStage) => (pointStage > lastRound ? "at the end" : `in round ${pointStage}`);
    const fromText = previousPoint ? ` from ${formatMetricValue(previousPoint[1], chart.metric)}` : "";
    return createHtml(
      "li",
      {},
      createHtml("span", { class: "glyph" }, EVENT_GLYPHS[message] ?? "•"),
      createHtml("b", {}, `Round ${round}. `),
      text,
      nextPoint &&
        ` Its ${chart.metric.words} went${fromText} to ${formatMetricValue(nextPoint[1], chart.metric)} ${formatStage(nextPoint[0])}.`,
      buildExplainUrl && [" ", createHtml("a", { href: buildExplainUrl(selectedSubnode, Math.max(round, 1)) }, "Why?")],
      " ",
      createHtml(
        "button",
        { class: "more", onclick: () => setZoomRange(`${Math.max(1, round - 4)}-${round + 5}`) },
        "Zoom",
      ),
    );
  }
  return createHtml("ol", { class: "story" }, renderTruncatedList(events, MAX_LISTED_EVENTS, renderEvent));
}
