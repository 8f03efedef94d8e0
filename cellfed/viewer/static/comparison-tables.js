// The tables that compare the entries of one group: their results, and their metric by subnode.

import { computeExtent } from "./chart.js";
import { getSeriesClass, renderLineSample, renderReferenceLabel } from "./comparison-charts.js";
import { createHtml, renderNote, renderTable } from "./dom.js";
import { capitalize, formatBytes, formatDirection, formatNumber, formatPercent, formatSeconds } from "./format.js";

const formatIfFinite = (value, formatValue) => (Number.isFinite(value) ? formatValue(value) : "–");
const formatSigned = (value) => `${value > 0 ? "+" : ""}${formatNumber(value)}`;
const formatMeanAndSpread = ({ mean, spread }) =>
  formatNumber(mean) + (Number.isFinite(spread) ? ` ± ${spread.toPrecision(2)}` : "");

function formatDifference({ versus, difference, difference_low: low, difference_high: high }) {
  const interval = Number.isFinite(low) ? ` [${formatSigned(low)}, ${formatSigned(high)}]` : "";
  return versus ? `${formatSigned(difference)}${interval}` : "–";
}

function formatTimeToTarget({ time_to_target_s: time, reached, seeds }) {
  if (Number.isFinite(time) || !seeds) return formatIfFinite(time, formatSeconds);
  return reached ? `reached on ${reached} of ${seeds} seeds` : "not reached";
}

function renderRunLinks({ runs, errors, missing, run_count: runCount }, buildUrl) {
  const pendingCount = runCount - runs.length - errors.length - missing.length;
  const counts = { failed: errors.length, missing: missing.length, pending: pendingCount };
  return [
    runs.map(({ key, seed }) => createHtml("a", { href: buildUrl(key) }, `seed ${seed}`)),
    Object.entries(counts).map(([state, count]) => count > 0 && ` ${count} ${state}`),
  ];
}

/** Render the final results of the `entries` and `references` of one group. */
export function renderResultsTable({ metric, entries, references, ranking, confidence }, buildUrl) {
  const hasSeeds = entries.some((entry) => entry.run_count > 1);
  const hasDifferences = entries.some(({ difference }) => difference.versus);
  const targets = new Set(entries.map(({ figures }) => formatIfFinite(figures.target, formatNumber)));
  targets.delete("–");
  const isBest = (index) => ranking.length > 1 && index === ranking[0];
  const columns = [
    ["", ({ name, index }) => [renderLineSample(getSeriesClass(index)), createHtml("bdi", {}, name)]],
    [
      metric?.label ?? "metric",
      ({ figures, index }) => createHtml("span", { class: isBest(index) && "best" }, formatMeanAndSpread(figures)),
    ],
    ["worst subnode", ({ figures }) => formatNumber(figures.worst)],
    hasDifferences && [
      "from the best other",
      ({ difference }) => createHtml("span", { title: difference.versus }, formatDifference(difference)),
    ],
    targets.size > 0 && [
      `time to target${targets.size === 1 ? ` (${[...targets][0]})` : ""}`,
      ({ figures }) => formatTimeToTarget(figures),
    ],
    ["uplink", ({ figures }) => formatIfFinite(figures.uplink_bytes, formatBytes)],
    ["downlink", ({ figures }) => formatIfFinite(figures.downlink_bytes, formatBytes)],
    [
      "emulated time",
      ({ figures, has_radio: hasRadio }) =>
        formatIfFinite(figures.emulated_s, (time) => formatSeconds(time) + (hasRadio ? "" : " without transfers")),
    ],
    [
      "energy",
      ({ figures, has_radio: hasRadio }) =>
        hasRadio ? formatIfFinite(figures.energy_j, (joules) => `${formatNumber(joules)} J`) : "no radio",
    ],
    ["open a run", (entry) => renderRunLinks(entry, buildUrl)],
  ].filter(Boolean);
  const renderReferenceCells = (reference, index) => [
    renderReferenceLabel(reference, index),
    formatMeanAndSpread(reference),
    formatNumber(reference.worst),
    ...Array(columns.length - 3).fill(""),
  ];
  const rows = entries.map((entry) => columns.map(([, renderCell]) => renderCell(entry)));
  return [
    renderNote([
      hasSeeds
        ? "At the end: means over seeds, ± their standard deviation. A chart's band spans the seeds."
        : "At the end of each run that has finished.",
      hasSeeds && hasDifferences && ` Differences are paired by seed, with ${formatPercent(confidence)} intervals.`,
    ]),
    renderTable(
      columns.map(([heading]) =>
        createHtml("span", { style: { whiteSpace: "normal", overflowWrap: "normal" } }, heading),
      ),
      [...rows, ...references.map(renderReferenceCells)],
    ),
  ];
}

/** Render the final `metric` of `entries` for each of `subnodes`. */
export function renderSubnodeTable({ metric, entries, subnodes }, buildUrl) {
  function renderCells(subnode, subnodeIndex) {
    const values = entries.map((entry) => entry.subnodes[subnodeIndex]);
    const bestValue = computeExtent(values)[metric.higher_is_better ? 1 : 0];
    const renderCell = (value, index) =>
      value === null
        ? "–"
        : createHtml(
            "a",
            {
              class: value === bestValue && values.filter(Number.isFinite).length > 1 && "best",
              href: buildUrl(entries[index].runs[0].key, subnode),
            },
            formatNumber(value),
          );
    return [createHtml("bdi", {}, subnode), ...values.map(renderCell)];
  }
  return [
    renderNote(
      `${capitalize(metric.label)} at the end, over seeds; ${formatDirection(metric)}, and the best is bold. A value links to its curve on the first seed.`,
    ),
    renderTable(
      ["subnode", ...entries.map(({ label, name }) => createHtml("span", { title: name }, label))],
      subnodes.map(renderCells),
    ),
  ];
}
