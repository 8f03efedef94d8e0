// The pages for several runs: a study, a comparison of two runs, and the list of runs.

import { createComparisonView } from "./comparison.js";
import { createAutocomplete, renderToolbar } from "./controls.js";
import { Panel, createHtml, renderNote, renderTable } from "./dom.js";
import { formatCount, formatMetricValue } from "./format.js";
import { buildRunUrl, buildUpdatedUrl, fetchApi, getUrlParameters, navigateTo } from "./navigation.js";
import { createApiPage } from "./page.js";
import { listStudyProblems, renderStudyProblems, renderStudySummary } from "./study-summary.js";

// The overview covers only the open run, so pages that show other runs also reload at this interval.
const RELOAD_INTERVAL_MS = 2000;
const renderWrappingText = (text) => createHtml("span", { class: "wrapping" }, text);
const buildLearningUrl = (run, subnode) => buildRunUrl({ run, view: "learning", subnode });

/** Create the page that compares the runs of the study in `overview`. */
export function createStudyPage(overview) {
  const [view, otherRunsPanel] = [createComparisonView(buildLearningUrl), new Panel()];
  const [summaryPanel, problemPanel] = [new Panel(), new Panel()];
  const renderCells = ({ key, settings }) => [...settings, createHtml("a", { href: buildLearningUrl(key) }, "open")];
  function renderResponse(response) {
    const problems = listStudyProblems(response);
    summaryPanel.render("Outcome", response, () => renderStudySummary(response));
    problemPanel.render(problems.length > 0 && "Failures and warnings", problems, () => renderStudyProblems(problems));
    view.render(response);
    otherRunsPanel.render(response.others.length > 0 && "Other runs", response.others, () => [
      renderNote("Tuning runs, and runs of an earlier command."),
      renderTable(["method", "policy", "learning rate", "seed", ""], response.others.map(renderCells)),
    ]);
  }
  return createApiPage({
    overview,
    endpoint: "study",
    contents: [summaryPanel.element, problemPanel.element, view.element, otherRunsPanel.element],
    renderResponse,
  });
}

/** Create the page that compares the run in `overview` with the run in the `other` URL parameter. */
export function createComparePage(overview) {
  const [view, settingsPanel] = [createComparisonView(buildLearningUrl), new Panel()];
  const runPicker = createAutocomplete("Beside", "pick a run", (otherRun) =>
    navigateTo(buildUpdatedUrl({ view: "compare", other: otherRun })),
  );
  let runs = [];
  // Without the `other` parameter, use the second run on the command line, or else the next run in the list.
  const getOtherRun = ({ key, second }) =>
    getUrlParameters().get("other") ?? [second, runs[runs.indexOf(key) + 1], ...runs].find((run) => run && run !== key);
  const page = createApiPage({
    overview,
    endpoint: "pair",
    reloadIntervalMs: RELOAD_INTERVAL_MS,
    buildQuery: (overview) => ({ other: getOtherRun(overview) }),
    controls: renderToolbar(runPicker.element),
    contents: [view.element, settingsPanel.element],
    syncControls: (_, overview) =>
      runPicker.setState(
        runs.filter((run) => run !== overview.key),
        getOtherRun(overview),
      ),
    renderResponse(response) {
      const names = response.groups.flatMap(({ entries }) => entries.map(({ name }) => name));
      const rows = response.differences.map((row) => row.map((cell) => cell.split("\n").map(renderWrappingText)));
      settingsPanel.render("Settings that differ", [names, response.differences], () =>
        rows.length ? renderTable(["setting", ...names].map(renderWrappingText), rows) : renderNote("None."),
      );
      view.render(response);
    },
  });
  async function navigate() {
    runs = (await fetchApi("runs").catch(() => ({ runs }))).runs;
    await page.navigate();
  }
  return { ...page, navigate };
}

const formatDate = (seconds) =>
  seconds ? new Date(1000 * seconds).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" }) : "–";

function formatResult({ error, is_study: isStudy, finished_count: finishedCount, run_count: runCount, ...run }) {
  if (error || isStudy) return error ?? `${finishedCount} of ${formatCount(runCount, "run")}`;
  const result = Number.isFinite(run.mean) ? `${run.metric.words} ${formatMetricValue(run.mean, run.metric)}` : "none";
  return `${result} after ${formatCount(run.rounds, "round")}`;
}

/** Create the page that lists all runs and studies, and marks the one in `overview`. */
export function createRunsPage(overview) {
  const listPanel = new Panel();
  function renderResponse({ entries }, { key: displayedKey, state: displayedState }) {
    const renderCells = (entry) => [
      createHtml("a", { href: buildRunUrl({ run: entry.key }) }, entry.key),
      renderWrappingText(entry.method || "–"),
      renderWrappingText(formatResult(entry)),
      formatDate(entry.started_at),
      entry.state,
      entry.key === displayedKey
        ? "shown now"
        : !entry.is_study &&
          displayedState !== "study" &&
          createHtml("a", { href: buildRunUrl({ run: displayedKey, view: "compare", other: entry.key }) }, "compare"),
    ];
    listPanel.render("Runs and studies", entries, () =>
      renderTable(["directory", "method", "result", "started", "state", ""], entries.map(renderCells)),
    );
  }
  return createApiPage({
    overview,
    endpoint: "runs",
    reloadIntervalMs: RELOAD_INTERVAL_MS,
    contents: listPanel.element,
    renderResponse,
  });
}
