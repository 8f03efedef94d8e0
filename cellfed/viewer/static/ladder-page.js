// The ladder page: moves a window over the trace's lines as the user scrolls or the trace grows.

import { renderToolbar } from "./controls.js";
import { DetailPane } from "./detail.js";
import { createHtml } from "./dom.js";
import { FILTER_PARAMETERS, applyFilter, createFilterBar } from "./filter-bar.js";
import { Ladder } from "./ladder.js";
import { buildSubnodeLanes, isSubnode } from "./lanes.js";
import { buildRunUrl, getUrlParameters, replaceUrlParameters, updateHistoryState } from "./navigation.js";
import { END_OFFSET, TraceWindow } from "./trace-window.js";

const PREFETCH_DISTANCE_PX = 400;
const MAX_CATCH_UP_PAGES = 4;
const SCROLL_DEBOUNCE_MS = 200;

/** Create the ladder page for the run in `overview`. */
export function createLadderPage(overview) {
  const detailPane = new DetailPane(() => ladder.clearSelection());
  const ladder = new Ladder({ onRow: showRow, onLane: showLane, onResize: scrollToEndIfFollowing });
  const [viewport, filters] = [ladder.element, createFilterBar()];
  const followCheckbox = createHtml("input", { type: "checkbox", onchange: startFollowing });
  let [activeWindow, taskQueue, isLoaded, lastAutoScrollTop, debounceTimer] = [null, Promise.resolve(), false, 0, null];
  const getDistanceToEnd = () => viewport.scrollHeight - viewport.scrollTop - viewport.clientHeight;

  function showRow(row) {
    followCheckbox.checked &&= !row;
    replaceUrlParameters({ at: row?.at });
    const subnodes = row
      ? [row.source, ...row.destinations, row.passed_on_for].filter((node) => node && isSubnode(node))
      : [];
    const explainUrl =
      subnodes.length === 1 && row.round > 0 && buildRunUrl({ view: "explain", subnode: subnodes[0], n: row.round });
    detailPane.showRow(row, explainUrl && createHtml("a", { href: explainUrl }, "Explain this subnode in this round"));
  }

  function showLane(lane) {
    if (lane.members.length === 1) applyFilter({ node: lane.members });
    else detailPane.showLane(lane, (node) => applyFilter({ node }));
  }

  // Called after every change of the ladder's height, so a scrollTop below `lastAutoScrollTop` implies user scrolling.
  function scrollToEndIfFollowing() {
    if (followCheckbox.checked) viewport.scrollTop = viewport.scrollHeight;
    lastAutoScrollTop = viewport.scrollTop;
  }

  function startFollowing() {
    if (!followCheckbox.checked) return;
    ladder.selectRow(null);
    scrollToEndIfFollowing();
    enqueueTask(loadAdjacentRows);
  }

  function stopFollowingIfScrolledUp() {
    if (isLoaded && viewport.scrollTop < lastAutoScrollTop - 1 && getDistanceToEnd() > 1)
      followCheckbox.checked = false;
  }

  function applyLayoutChange(change) {
    stopFollowingIfScrolledUp();
    change();
    scrollToEndIfFollowing();
  }

  // Serialize requests, since each starts at the offset where the previous one ended. Tasks queued for a previous
  // URL's window are skipped.
  function enqueueTask(task) {
    const traceWindow = activeWindow;
    const getFooterText = () =>
      traceWindow.rows.length ? "" : traceWindow.size ? "No line matches." : "The run has no lines yet.";
    taskQueue = taskQueue
      .then(() => traceWindow === activeWindow && task(traceWindow))
      .then(getFooterText, (error) => error.message)
      .then((text) => traceWindow === activeWindow && applyLayoutChange(() => (ladder.footer.textContent = text)));
    return taskQueue;
  }

  async function jumpToBoundary(traceWindow, toEnd) {
    await traceWindow.loadPageAt(toEnd ? { before: END_OFFSET } : { after: 0 });
    if (traceWindow === activeWindow) viewport.scrollTop = toEnd ? viewport.scrollHeight : 0;
  }

  // Load at the saved `scrollPosition`, or else at `selectedOffset`. If a filter excludes that line, use the next one.
  async function loadInitialRows(traceWindow, scrollPosition, selectedOffset) {
    const anchor = scrollPosition?.at ?? selectedOffset;
    if (followCheckbox.checked || anchor === null) await jumpToBoundary(traceWindow, followCheckbox.checked);
    else {
      await traceWindow.loadPageAt({ after: anchor });
      const firstRow = traceWindow.rows[0];
      await traceWindow.loadPreviousPage();
      const row = firstRow ?? traceWindow.rows.at(-1);
      if (traceWindow === activeWindow && row)
        ladder.scrollTo({ row, gap: scrollPosition?.gap ?? viewport.clientHeight / 3 });
    }
    if (traceWindow !== activeWindow) return;
    ladder.selectRow(traceWindow.rows.find((row) => String(row.at) === selectedOffset) ?? null);
    isLoaded = true;
  }

  async function loadAdjacentRows(traceWindow) {
    if (!isLoaded) return;
    if (followCheckbox.checked) {
      // Skip to the end only if the window is more than MAX_CATCH_UP_PAGES pages behind.
      for (
        let pageCount = 0;
        pageCount < MAX_CATCH_UP_PAGES && traceWindow.hasNextPage && followCheckbox.checked;
        pageCount += 1
      )
        await traceWindow.loadNextPage();
      if (traceWindow.hasNextPage && followCheckbox.checked) await traceWindow.loadPageAt({ before: END_OFFSET });
    } else if (traceWindow.hasNextPage && getDistanceToEnd() < PREFETCH_DISTANCE_PX) await traceWindow.loadNextPage();
    else if (traceWindow.start > 0 && viewport.scrollTop < PREFETCH_DISTANCE_PX) await traceWindow.loadPreviousPage();
  }

  function saveScrollPosition() {
    const scrollPosition = ladder.getScrollAnchor();
    if (isLoaded)
      updateHistoryState({
        scrollPosition: {
          at: scrollPosition?.row.at ?? history.state?.scrollPosition?.at,
          gap: scrollPosition?.gap,
          isFollowing: followCheckbox.checked,
        },
      });
  }

  function updateLanes() {
    filters.update(overview);
    const lanes = buildSubnodeLanes(overview, getUrlParameters().getAll("node"));
    applyLayoutChange(() =>
      ladder.setLanes(overview.centrals, lanes, overview.direct || getUrlParameters().has("radio")),
    );
  }

  function navigate() {
    const [scrollPosition, selectedOffset] = [history.state?.scrollPosition, getUrlParameters().get("at")];
    const filterValues = Object.fromEntries(FILTER_PARAMETERS.map((key) => [key, getUrlParameters().getAll(key)]));
    clearTimeout(debounceTimer);
    [isLoaded, taskQueue] = [false, Promise.resolve()];
    activeWindow = new TraceWindow(
      filterValues,
      (traceWindow) => traceWindow === activeWindow && applyLayoutChange(() => ladder.setRows(traceWindow.rows)),
    );
    followCheckbox.checked =
      selectedOffset === null && (scrollPosition?.isFollowing ?? ["live", "starting"].includes(overview.state));
    ladder.setRows([]);
    ladder.footer.textContent = "";
    filters.navigate();
    updateLanes();
    return enqueueTask((traceWindow) => loadInitialRows(traceWindow, scrollPosition, selectedOffset));
  }

  function update(newOverview) {
    overview = newOverview;
    activeWindow.size = Math.max(activeWindow.size, overview.end);
    updateLanes();
    // Retry the initial load if it failed, for example because the server was unreachable.
    return enqueueTask((traceWindow) =>
      isLoaded
        ? loadAdjacentRows(traceWindow)
        : loadInitialRows(traceWindow, history.state?.scrollPosition, getUrlParameters().get("at")),
    );
  }

  const listeners = { keydown: (event) => ladder.handleKeyDown(event), beforenavigate: saveScrollPosition };
  for (const [name, listener] of Object.entries(listeners))
    addEventListener(name, function forwardWhileConnected(event) {
      if (viewport.isConnected) listener(event);
      else removeEventListener(name, forwardWhileConnected);
    });
  viewport.addEventListener("scroll", () => {
    stopFollowingIfScrolledUp();
    if (!followCheckbox.checked) enqueueTask(loadAdjacentRows);
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(() => viewport.isConnected && saveScrollPosition(), SCROLL_DEBOUNCE_MS);
  });

  const renderJumpButton = (label, toEnd) =>
    createHtml(
      "button",
      {
        onclick: () => (
          (followCheckbox.checked &&= toEnd),
          enqueueTask((traceWindow) => jumpToBoundary(traceWindow, toEnd))
        ),
      },
      label,
    );
  const scrollControls = createHtml(
    "span",
    { class: "group moving" },
    renderJumpButton("First", false),
    renderJumpButton("Last", true),
    createHtml("label", { class: "field" }, followCheckbox, "Follow"),
  );
  const splitPane = createHtml("div", { class: "split" }, viewport, detailPane.element);
  return {
    element: createHtml(
      "div",
      { class: "ladder-page" },
      renderToolbar(filters.controls, scrollControls),
      filters.chips,
      splitPane,
    ),
    update,
    navigate,
  };
}
