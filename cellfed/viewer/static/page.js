// A page that renders one API response, and reloads it when the URL or the run's overview changes.

import { createHtml } from "./dom.js";
import { fetchApi } from "./navigation.js";

// Rendering waits for this promise: replacing an element between pointerdown and pointerup cancels the click.
let pointerRelease = null;
addEventListener(
  "pointerdown",
  (event) => (pointerRelease = event.target.closest(".contents, .tiles, .answers") && Promise.withResolvers()),
);
for (const eventName of ["pointerup", "pointercancel", "contextmenu", "blur"])
  addEventListener(eventName, () => setTimeout(() => pointerRelease?.resolve()));

/**
 * Create a page that fetches `endpoint` with `buildQuery(overview)` and passes the result to `renderResponse`. If the
 * request fails, `contents` are hidden and `controls` stay visible. It reloads at least every `reloadIntervalMs`.
 */
export function createApiPage({
  overview,
  endpoint,
  buildQuery = () => ({}),
  controls = [],
  contents,
  renderResponse,
  syncControls,
  reloadIntervalMs = Infinity,
}) {
  const errorMessage = createHtml("p", { class: "note error", role: "alert", hidden: true });
  const loadingMessage = createHtml("p", { class: "note loading" }, "Loading…");
  const body = createHtml("div", { class: "stack" }, contents);
  const element = createHtml("div", { class: `page ${endpoint}` }, controls, errorMessage, loadingMessage, body);
  const computeCacheKey = ({ end, state, entries }) =>
    `${end} ${state} ${entries} ${Math.floor(performance.now() / reloadIntervalMs)}`;
  let [renderedCacheKey, latestRequestId] = [null, 0];

  async function loadAndRender() {
    const [requestId, cacheKey] = [(latestRequestId += 1), computeCacheKey(overview)];
    let [response, errorText] = [null, ""];
    await fetchApi(endpoint, buildQuery(overview)).then(
      (result) => (response = result),
      (error) => (errorText = error.message),
    );
    await pointerRelease?.promise;
    if (requestId !== latestRequestId || !element.isConnected) return;
    loadingMessage.remove();
    [errorMessage.textContent, errorMessage.hidden, body.hidden] = [errorText, !errorText, !response];
    syncControls?.(response, overview);
    if (response) renderResponse(response, overview);
    renderedCacheKey = response && !(response.counted < 1) ? cacheKey : null;
    if (response?.counted < 1) loadAndRender();
  }

  return {
    element,
    navigate: loadAndRender,
    update(newOverview) {
      overview = newOverview;
      return renderedCacheKey === computeCacheKey(newOverview) ? null : loadAndRender();
    },
  };
}
