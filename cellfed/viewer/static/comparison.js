// The cards that compare runs. Entries share charts and tables only within a group, which has one metric and unit.

import { renderBandChart } from "./comparison-charts.js";
import { renderResultsTable, renderSubnodeTable } from "./comparison-tables.js";
import { Panel, createHtml, renderNote, setChildren } from "./dom.js";
import { abbreviateNames, capitalize } from "./format.js";

function createGroupView(buildUrl) {
  const [roundPanel, timePanel, resultsPanel, subnodePanel] = Array.from({ length: 4 }, () => new Panel());
  function render(group, titleSuffix) {
    const { metric, references, subnodes } = group;
    const entries = group.entries.filter(({ runs }) => runs.length > 0);
    const formatTitle = (axis) => metric && `${capitalize(metric.words)} by ${axis}${titleSuffix}`;
    roundPanel.render(formatTitle("round"), group, (width) =>
      renderBandChart(width, { metric, entries, references }, "round", "rounds completed"),
    );
    const radioEntries = entries.filter((entry) => entry.has_radio);
    const otherEntries = entries.filter((entry) => !entry.has_radio);
    timePanel.render(formatTitle("emulated time"), group, (width) => [
      renderBandChart(
        width,
        { metric, entries: radioEntries.length ? radioEntries : entries, references },
        "emulated_s",
        "emulated time (s)",
      ),
      otherEntries.length > 0 &&
        renderNote(
          radioEntries.length
            ? `Not drawn: ${otherEntries.map(({ label }) => label).join(", ")}. Without a radio, transfers take no time.`
            : "Without a radio, transfers take no time.",
        ),
    ]);
    resultsPanel.render(`Results${titleSuffix}`, group, () => renderResultsTable(group, buildUrl));
    subnodePanel.render(subnodes.length > 0 && `By subnode${titleSuffix}`, group, () =>
      renderSubnodeTable({ metric, entries, subnodes }, buildUrl),
    );
  }
  const charts = createHtml("div", { class: "cards" }, roundPanel.element, timePanel.element);
  return { elements: [charts, resultsPanel.element, subnodePanel.element], render };
}

/** Create the comparison's charts and tables. `buildUrl(run, subnode)` returns the URL of a run. */
export function createComparisonView(buildUrl) {
  const [element, metricPanel] = [createHtml("div", { class: "stack" }), new Panel()];
  let groupViews = [];
  function render({ groups, confidence, references = [] }) {
    if (groups.length !== groupViews.length) {
      groupViews = groups.map(() => createGroupView(buildUrl));
      setChildren(element, metricPanel.element, ...groupViews.map(({ elements }) => elements));
    }
    const labels = abbreviateNames(
      groups.flatMap(({ entries }) => entries.map(({ name }) => name)),
      44,
    );
    const groupNames = groups.map(({ entries }) => entries.map(({ name }) => labels.get(name)).join("; "));
    const descriptions = groups.map(({ metric }, index) => `${groupNames[index]}: ${metric?.label}`);
    metricPanel.render(groups.length > 1 && "Not comparable", descriptions, () => [
      renderNote("These runs differ in their metric, its unit or their targets, so they are shown separately."),
      descriptions.map((text) => createHtml("p", {}, text)),
    ]);
    groups.forEach((group, index) => {
      const entries = group.entries.map((entry) => ({ ...entry, label: labels.get(entry.name) }));
      const titleSuffix = groups.length > 1 ? `: ${entries[0].label}${entries.length > 1 ? " and others" : ""}` : "";
      groupViews[index].render({ ...group, entries, confidence, references: index ? [] : references }, titleSuffix);
    });
  }
  return { element, render };
}
