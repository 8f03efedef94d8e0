// Entry point of the viewer: polls the run's overview and updates the view that the URL selects.

import { createComparePage, createRunsPage, createStudyPage } from "./comparison-pages.js";
import { createHtml, setChildren } from "./dom.js";
import { formatRunSummary } from "./format.js";
import { createLadderPage } from "./ladder-page.js";
import {
  buildUpdatedUrl,
  fetchApi,
  getRequestedRun,
  getUrlParameters,
  navigateTo,
  replaceUrlParameters,
  setDisplayedRun,
  updateHistoryState,
} from "./navigation.js";
import { createExplainPage, createLearningPage, createMapPage, createRoundsPage } from "./pages.js";

const isRun = ({ state }) => state !== "study";
// A page has an `element`, `update(overview)`, called after each poll, and `navigate()`, called when the URL changes.
const VIEWS = [
  { name: "ladder", createPage: createLadderPage, isAvailable: isRun },
  { name: "rounds", createPage: createRoundsPage, isAvailable: isRun },
  { name: "learning", createPage: createLearningPage, isAvailable: isRun },
  { name: "map", createPage: createMapPage, isAvailable: (overview) => overview.has_map },
  { name: "explain", createPage: createExplainPage, isAvailable: isRun },
  {
    name: "compare",
    createPage: createComparePage,
    isAvailable: (overview) => isRun(overview) && (overview.entries > 1 || overview.study !== null),
  },
  { name: "study", createPage: createStudyPage, isAvailable: ({ study }) => study !== null },
  { name: "runs", createPage: createRunsPage, isAvailable: ({ entries }) => entries > 1 },
];
const POLL_INTERVAL_MS = 500;
const [nav, runHeader, noticeElement, main] = ["nav", "#run", "#notice", "main"].map((selector) =>
  document.querySelector(selector),
);

let [overview, activeView, activePage, isStaleLink] = [null, null, null, false];
const cacheKeys = new Map();

// Render only when `cacheKey` changes: replacing a link between pointerdown and pointerup cancels the click.
function fillIfChanged(element, cacheKey, children) {
  if (cacheKeys.get(element) !== JSON.stringify(cacheKey)) setChildren(element, children);
  cacheKeys.set(element, JSON.stringify(cacheKey));
}

function showNotice(text, linkText) {
  fillIfChanged(noticeElement, [text, linkText], [text, " ", linkText && createHtml("a", { href: "?" }, linkText)]);
  noticeElement.hidden = !text;
}

function showRunNotice({ key, first: defaultRun, study, is_watching: isWatching, cut_short: isTruncated }) {
  if (isStaleLink) showNotice("The linked line no longer exists: its directory now holds another run.");
  else if (isWatching && defaultRun !== (study ?? key))
    showNotice(`This is not the newest run, which is ${defaultRun}.`, "Show it");
  else showNotice(isTruncated ? "The trace's last line is truncated and is skipped." : "");
}

async function openRequestedView() {
  const availableViews = VIEWS.filter(({ isAvailable }) => isAvailable(overview));
  const requestedView = getUrlParameters().get("view");
  const targetView = availableViews.find(({ name }) => name === requestedView) ?? availableViews[0];
  const renderTab = ({ name }) =>
    createHtml(
      "a",
      { href: buildUpdatedUrl({ view: name }), "aria-current": name === targetView.name && "page" },
      name,
    );
  fillIfChanged(nav, [targetView.name, availableViews.map(({ name }) => name)], availableViews.map(renderTab));
  for (const link of nav.children) link.href = buildUpdatedUrl({ view: link.textContent });
  const scrollTop = history.state?.scrollTop;
  if (targetView !== activeView) {
    [activeView, activePage] = [targetView, targetView.createPage(overview)];
    setChildren(main, activePage.element);
  }
  await activePage.navigate();
  if (scrollTop !== undefined) main.scrollTop = scrollTop;
}

async function refreshOverview() {
  const requestedRun = getRequestedRun();
  try {
    const newOverview = await fetchApi("overview", { run: requestedRun });
    if (requestedRun !== getRequestedRun()) return;
    const previousOverview = overview;
    overview = newOverview;
    setDisplayedRun(newOverview);
    document.title = `${newOverview.name} · cellfed`;
    const summary = isRun(newOverview) ? formatRunSummary(newOverview) : "";
    const stateBadge = createHtml("span", { class: `state ${newOverview.state}` }, newOverview.state);
    fillIfChanged(
      runHeader,
      [newOverview.name, summary, newOverview.state],
      [createHtml("b", {}, newOverview.name), createHtml("span", {}, summary), stateBadge],
    );
    const isTruncated = isRun(newOverview) && newOverview.end < previousOverview?.end;
    if (previousOverview?.identity !== newOverview.identity || isTruncated) {
      isStaleLink = getUrlParameters().has("id") && getUrlParameters().get("id") !== newOverview.trace_id;
      if (isStaleLink || (previousOverview && (requestedRun === null || previousOverview.key === newOverview.key)))
        clearTracePosition();
      activeView = null;
    }
    showRunNotice(newOverview);
    await (activeView === null || previousOverview.entries !== newOverview.entries
      ? openRequestedView()
      : activePage.update(newOverview));
  } catch (error) {
    if (requestedRun !== null && requestedRun !== overview?.key) {
      [overview, activeView] = [null, null];
      [nav, runHeader].forEach((element) => fillIfChanged(element, null, null));
      setChildren(main);
    }
    showNotice(error.message, requestedRun !== null && overview === null && "Show the default run");
  }
}

function clearTracePosition() {
  replaceUrlParameters({ at: null, n: null });
  updateHistoryState({ scrollPosition: null });
}

async function pollOverview() {
  await refreshOverview();
  setTimeout(pollOverview, POLL_INTERVAL_MS);
}

addEventListener("beforenavigate", () => updateHistoryState({ scrollTop: main.scrollTop }));
addEventListener("popstate", () => {
  isStaleLink = false;
  if (!overview || (getRequestedRun() ?? overview.first) !== overview.key) return refreshOverview();
  setDisplayedRun(overview);
  openRequestedView();
});
addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (link.closest("nav")) navigateTo(buildUpdatedUrl({ view: link.textContent }), { keepScrollPosition: true });
  else navigateTo(link.getAttribute("href"));
});
pollOverview();
