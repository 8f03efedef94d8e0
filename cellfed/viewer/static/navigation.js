// URL state and API requests. The URL parameters define the view, so it can be bookmarked or shared. The scroll
// position is stored in `history.state`.

let displayedRun = null;
// True from a visit of a URL without `run` until the next selection. The page then switches to each newer run.
let isFollowingDefaultRun = !new URLSearchParams(location.search).has("run");
addEventListener("popstate", () => (isFollowingDefaultRun = !getUrlParameters().has("run")));

/** Return the key of the run that the user selected, or null for the server's default run. */
export const getRequestedRun = () => (isFollowingDefaultRun ? null : getUrlParameters().get("run"));

/** Set the run, given by its `overview`, that API requests refer to, and name it in the URL. */
export function setDisplayedRun(overview) {
  displayedRun = overview;
  if (getUrlParameters().get("run") === overview.key) return;
  const view = getUrlParameters().get("view") ?? (overview.second && !location.search ? "compare" : null);
  history.replaceState(history.state, "", buildUpdatedUrl({ run: overview.key, view }));
}

/** Return the query parameters of the current URL. */
export const getUrlParameters = () => new URLSearchParams(location.search);

function mergeParameters(baseParameters, values) {
  const query = new URLSearchParams(baseParameters);
  for (const [key, newValue] of Object.entries(values)) {
    query.delete(key);
    for (const value of [newValue ?? []].flat()) if (value !== "") query.append(key, value);
  }
  return query;
}

/** Return the query string of `baseParameters` with `changes` applied. A null value removes its parameter. */
export function buildUpdatedUrl(changes, baseParameters = getUrlParameters()) {
  const query = mergeParameters(baseParameters, changes);
  if (displayedRun && !query.has("run")) query.set("run", displayedRun.key);
  // `at` is a byte offset in the trace. The trace ID detects that another run has replaced the directory's contents.
  return `?${"at" in changes ? mergeParameters(query, { id: query.has("at") ? displayedRun?.trace_id : null }) : query}`;
}

/** Return a query string with only `values` and the current `run` parameter. */
export const buildRunUrl = (values) => buildUpdatedUrl({ run: getUrlParameters().get("run"), ...values }, "");

/** Merge `state` into the state of the current history entry. */
export const updateHistoryState = (state) => history.replaceState({ ...history.state, ...state }, "");

/** Apply `changes` to the current URL without adding a history entry or rendering. */
export function replaceUrlParameters(changes) {
  isFollowingDefaultRun &&= Object.values(changes).every((value) => value === null || value === undefined);
  history.replaceState(history.state, "", buildUpdatedUrl(changes));
}

/** Add a history entry for `url` and render its view. `keepScrollPosition` copies the ladder's position. */
export function navigateTo(url, { keepScrollPosition = false } = {}) {
  dispatchEvent(new Event("beforenavigate"));
  history.pushState(keepScrollPosition ? { scrollPosition: history.state?.scrollPosition } : null, "", url);
  dispatchEvent(new PopStateEvent("popstate"));
}

/** Return the JSON body of `api/<endpoint>` for the parameters `values`, or throw the server's error. */
export async function fetchApi(endpoint, values = {}) {
  const response = await fetch(`api/${endpoint}?${mergeParameters("", { run: displayedRun?.key, ...values })}`).catch(
    () => {
      throw new Error("the viewer's server does not respond");
    },
  );
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  return body;
}
