// Entry point of `cellfed report`: renders the JSON data embedded in the HTML file.

import { DetailPane } from "./detail.js";
import { Panel, createHtml, renderCard, renderNote, renderTable, setChildren } from "./dom.js";
import { renderExplanation } from "./explanation.js";
import {
  capitalize,
  formatMetricCaption,
  formatMetricValue,
  formatNumber,
  formatRunSummary,
  formatSeconds,
} from "./format.js";
import { Ladder } from "./ladder.js";
import { buildSubnodeLanes } from "./lanes.js";
import { createLearningView } from "./learning.js";
import { createMapView } from "./map.js";
import { renderRoundDurations, renderTimeline } from "./timeline.js";

const reportData = JSON.parse(document.getElementById("data").textContent);
const { overview, summary, learning, round, map, rows, explanations, scenario } = reportData;

function renderResults() {
  if (!summary) return renderNote("The run has not finished, so it has no final result.");
  const { metric } = overview;
  const renderTile = (value, label, caption) =>
    createHtml(
      "div",
      { class: "card tile" },
      createHtml("b", {}, value),
      createHtml("span", {}, label),
      createHtml("small", {}, caption),
    );
  const caption = formatMetricCaption(metric);
  return createHtml(
    "div",
    { class: "tiles" },
    renderTile(formatMetricValue(summary.metric.mean, metric), `${capitalize(metric.words)}, over subnodes`, caption),
    renderTile(formatMetricValue(summary.metric.worst, metric), "Worst subnode", caption),
    renderTile(String(summary.rounds), "Rounds"),
    renderTile(formatSeconds(summary.emulated_s), "Emulated time"),
  );
}

function renderSubnodeTable() {
  const hasLeft = (id) => !summary.subnodes[id].present && !summary.metric.test_only?.includes(id);
  const renderCells = ([id, subnodeSummary]) => [
    createHtml("bdi", {}, id),
    subnodeSummary.attacker ? "attacker" : subnodeSummary.present ? "member" : hasLeft(id) ? "left" : "test rows only",
    subnodeSummary.type,
    subnodeSummary.group,
    hasLeft(id) ? `(${formatNumber(subnodeSummary.metric)})` : formatNumber(subnodeSummary.metric),
    subnodeSummary.rounds_selected,
    subnodeSummary.training_rows,
  ];
  const indexById = new Map(overview.subnodes.map(({ id }, index) => [id, index]));
  const entries = Object.entries(summary.subnodes).sort(
    ([a], [b]) => (indexById.get(a) ?? indexById.size) - (indexById.get(b) ?? indexById.size),
  );
  const headings = [
    "subnode",
    "at the end",
    "type",
    "group",
    overview.metric.label,
    "rounds selected",
    "training rows",
  ];
  return [
    entries.some(([id]) => hasLeft(id)) &&
      renderNote("A value in brackets is the last measurement of a subnode that left. It is not in the mean."),
    renderTable(headings, entries.map(renderCells)),
  ];
}

function renderMessages() {
  const detailPane = new DetailPane(() => ladder.clearSelection());
  const ladder = new Ladder({
    onRow: (row) => detailPane.showRow(row),
    onLane: (lane) => lane.members.length > 1 && detailPane.showLane(lane),
  });
  ladder.setLanes(overview.centrals, buildSubnodeLanes(overview, []), overview.direct);
  ladder.setRows(rows);
  // While no row is selected, the arrow keys scroll the report.
  addEventListener(
    "keydown",
    (event) => (ladder.selectedRow || ["Escape", "Tab"].includes(event.key)) && ladder.handleKeyDown(event),
  );
  const countText = reportData.has_more_rows
    ? `The first ${rows.length} lines; the viewer has them all`
    : `${rows.length} lines`;
  return [
    renderNote(`${countText}. Click one for its fields.`),
    createHtml("div", { class: "split" }, ladder.element, detailPane.element),
  ];
}

function renderDecisions() {
  const renderCollapsible = ({ subnode, answers }, index) =>
    createHtml(
      "details",
      { open: index === 0 },
      createHtml(
        "summary",
        {},
        createHtml("bdi", {}, subnode),
        ` – ${answers.map(({ verdict }) => verdict).join(" ")}`,
      ),
      renderExplanation(subnode, answers),
    );
  return [
    explanations.length < overview.subnodes.length &&
      renderNote(`The first ${explanations.length} subnodes; the viewer has them all.`),
    explanations.map(renderCollapsible),
  ];
}

const selection = {};
const learningView = createLearningView((changes) =>
  learningView.render(learning, overview, Object.assign(selection, changes)),
);
const timelinePanel = new Panel();
const mapView = map?.map && createMapView();

setChildren(
  document.body,
  createHtml(
    "main",
    { class: "page" },
    createHtml(
      "div",
      {},
      createHtml("h1", {}, overview.name),
      renderNote(`${formatRunSummary(overview)} · ${overview.state}`),
    ),
    renderResults(),
    learningView.elements,
    summary && renderCard("Subnodes", renderSubnodeTable()),
    mapView?.element,
    timelinePanel.element,
    renderCard(round ? `How round ${round.round} began` : "How the run began", renderMessages()),
    explanations.length > 0 && renderCard(`Decisions in round ${explanations[0].round}`, renderDecisions()),
    scenario &&
      renderCard(
        "Scenario",
        createHtml("details", {}, createHtml("summary", {}, "Every setting"), createHtml("pre", {}, scenario)),
      ),
  ),
);
learningView.render(learning, overview, selection);
mapView?.render(map, null, overview);
timelinePanel.render(round && `Round ${round.round}`, round, (width) => [
  renderTimeline(width, round),
  round.lengths_s.length > 0 && renderRoundDurations(width, round.lengths_s, round.round),
]);
