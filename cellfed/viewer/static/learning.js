// The learning view of the viewer and the report: metric curves, model types, mixing weights and traffic.

import { createAutocomplete, createButton, createDropdown, createTextInput, renderToolbar } from "./controls.js";
import { renderCurves, renderEventList } from "./curves.js";
import { Panel, createHtml, renderNote, renderTruncatedList, setChildren } from "./dom.js";
import {
  capitalize,
  formatBytes,
  formatMetricCaption,
  formatMetricValue,
  formatPercent,
  formatSeconds,
} from "./format.js";
import { renderHeatMap } from "./mixing.js";
import { renderTraffic } from "./traffic.js";
import { renderTypeStrips } from "./type-strips.js";

const MAX_CHARTED_SUBNODES = 256;
const MAX_LISTED_RUN_EVENTS = 5;

function parseRoundRange(text) {
  const [first, last] = (text ?? "").split(/[-–]/).map((part) => Number.parseInt(part));
  return [first || 0, last > (first || 0) ? last : Infinity];
}

const renderRunEvent = ({ round, text }) => createHtml("li", {}, createHtml("b", {}, `Round ${round}. `), text);

function renderMetricTile(metric, isSelected, onSelectionChange) {
  const caption = formatMetricCaption(metric);
  return createHtml(
    "button",
    {
      class: "card tile",
      "aria-pressed": String(isSelected),
      onclick: () => onSelectionChange({ metric: metric.name }),
    },
    createHtml("b", {}, formatMetricValue(metric.mean, metric)),
    createHtml("span", {}, capitalize(metric.words)),
    createHtml("small", {}, caption),
  );
}

/**
 * Create the learning view. `onSelectionChange` receives changes of `subnode`, `metric`, `zoom` or `n` (the round).
 * The report has no server and omits `buildExplainUrl(subnode, round)`.
 */
export function createLearningView(onSelectionChange, buildExplainUrl) {
  const actions = {
    buildExplainUrl,
    selectSubnode: (subnode) => onSelectionChange({ subnode }),
    setZoomRange: (zoom) => onSelectionChange({ zoom }),
  };
  const zoomInput = createTextInput("Zoom to rounds", { class: "round", placeholder: "20-30" }, actions.setZoomRange);
  const subnodePicker = createAutocomplete("Subnode", "type or click a curve", actions.selectSubnode);
  const showAllButton = createButton("Show all", () => onSelectionChange({ subnode: null, zoom: null }));
  const mixingRoundDropdown = createDropdown("Round", (roundNumber) => onSelectionChange({ n: roundNumber }));
  const [notes, tiles] = [createHtml("span", { class: "note" }), createHtml("div", { class: "tiles" })];
  const [roundPanel, timePanel, eventPanel, runPanel, typePanel, bytesPanel, airtimePanel] = Array.from(
    { length: 7 },
    () => new Panel(),
  );
  const mixingPanel = new Panel(mixingRoundDropdown.element);
  const renderPanelGrid = (panels) =>
    createHtml(
      "div",
      { class: "cards" },
      panels.map(({ element }) => element),
    );

  function renderTiles(metrics, selectedMetric) {
    const focusedIndex = [...tiles.children].indexOf(document.activeElement);
    setChildren(
      tiles,
      metrics
        .filter(({ name }) => name !== "none")
        .map((metric) => renderMetricTile(metric, metric.name === selectedMetric, onSelectionChange)),
    );
    tiles.children[focusedIndex]?.focus({ preventScroll: true });
  }

  function render(learning, overview, selection) {
    const { histories, counted: indexedFraction } = learning;
    const chart =
      [...learning.charts, ...learning.single_charts].find(({ metric }) => metric.name === selection.metric) ??
      learning.charts[0];
    const selectedSubnode = histories.some(({ subnode }) => subnode === selection.subnode) ? selection.subnode : null;
    subnodePicker.setState(
      buildExplainUrl ? overview.subnodes.map(({ id }) => id) : histories.map(({ subnode }) => subnode),
      selectedSubnode ?? "",
    );
    showAllButton.setEnabled(Boolean(selectedSubnode || selection.zoom));
    zoomInput.setState(selection.zoom ?? "");
    mixingRoundDropdown.setState(
      learning.mixing_rounds.map((roundNumber) => [roundNumber, String(roundNumber)]),
      learning.mixing?.round,
    );
    mixingRoundDropdown.element.hidden = !learning.mixing || !buildExplainUrl;
    setChildren(
      notes,
      indexedFraction < 1 && `Counting: ${formatPercent(indexedFraction)} of the trace so far. `,
      overview.subnodes.length > MAX_CHARTED_SUBNODES && `The first ${MAX_CHARTED_SUBNODES} subnodes are drawn. `,
      learning.has_central_test_set && "The mean includes the test sets that belong to no subnode. ",
      overview.attack && "Attackers are not measured. ",
      "A subnode counts with its latest measurement, in the means too.",
    );
    renderTiles(learning.metrics, chart.metric.name);

    const chartData = {
      chart,
      histories,
      selectedSubnode,
      lastRound: overview.round,
      zoom: parseRoundRange(selection.zoom),
    };
    const timeChartData = { ...chartData, startTimes: learning.starts_s };
    const [description, totals] = [capitalize(chart.metric.words), [learning.traffic, learning.saving]];
    roundPanel.render(`${description} by round`, chartData, (width) => renderCurves(width, chartData, actions));
    timePanel.render(`${description} by emulated time`, timeChartData, (width) =>
      renderCurves(width, timeChartData, actions),
    );
    const selectedHistory = selectedSubnode && histories.find(({ subnode }) => subnode === selectedSubnode);
    eventPanel.render(
      selectedSubnode && `What happened to ${selectedSubnode}`,
      [
        selectedHistory,
        chart.metric,
        selectedHistory && chart.curves.find(({ subnode }) => subnode === selectedSubnode),
      ],
      () => selectedSubnode && renderEventList(chartData, actions),
    );
    runPanel.render(
      learning.run_events.length > 0 && "What happened to the run, the latest first",
      learning.run_events,
      () =>
        createHtml(
          "ol",
          { class: "run-events" },
          renderTruncatedList(learning.run_events, MAX_LISTED_RUN_EVENTS, renderRunEvent),
        ),
    );
    typePanel.render("Type by round", [histories, selectedSubnode, overview.round], (width) =>
      renderTypeStrips(width, chartData, actions),
    );
    mixingPanel.render("Mixing weights", learning.mixing, (width) =>
      learning.mixing ? renderHeatMap(width, learning.mixing) : renderNote("No individualized model has been mixed."),
    );
    bytesPanel.render("Bytes by delivery mode", totals, () => renderTraffic(learning, "bytes", formatBytes));
    airtimePanel.render("Airtime by delivery mode", totals, () => renderTraffic(learning, "airtime_s", formatSeconds));
  }

  return {
    elements: [
      renderToolbar(subnodePicker.element, zoomInput.element, showAllButton.element, notes),
      tiles,
      renderPanelGrid([roundPanel, timePanel]),
      eventPanel.element,
      runPanel.element,
      renderPanelGrid([typePanel, mixingPanel, bytesPanel, airtimePanel]),
    ],
    render,
  };
}
