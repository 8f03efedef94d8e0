// The pages for a single run, except the ladder.

import { createAutocomplete, createButton, createRoundSelector, createRoundSlider, renderToolbar } from "./controls.js";
import { Panel, createHtml, setChildren } from "./dom.js";
import { renderExplanation } from "./explanation.js";
import { createLearningView } from "./learning.js";
import { createMapView } from "./map.js";
import { buildRunUrl, buildUpdatedUrl, getUrlParameters, navigateTo, replaceUrlParameters } from "./navigation.js";
import { createApiPage } from "./page.js";
import { renderRoundDurations, renderTimeline } from "./timeline.js";

const updateSelection = (changes) => navigateTo(buildUpdatedUrl(changes), { keepScrollPosition: true });
const readUrlParameters = (...keys) => Object.fromEntries(keys.map((key) => [key, getUrlParameters().get(key)]));
const buildExplainUrl = (subnode, roundNumber) => buildRunUrl({ view: "explain", subnode, n: roundNumber });

function createRoundControls(getSubnode = () => null) {
  const roundSelector = createRoundSelector((roundNumber) => updateSelection({ n: roundNumber }));
  const messagesLink = createHtml("a", {}, "Its messages");
  function syncControls(response, overview) {
    const roundNumber = response?.round ?? Number(getUrlParameters().get("n") ?? overview.round);
    roundSelector.setState(roundNumber, overview.round, !getUrlParameters().has("n"));
    messagesLink.href = buildRunUrl({ node: response?.subnode ?? getSubnode(), round: roundNumber });
  }
  return { elements: [roundSelector.element, messagesLink], syncControls };
}

/** Create the page with one round's timeline and all round durations of the run in `overview`. */
export function createRoundsPage(overview) {
  const [controls, timelinePanel, durationPanel] = [createRoundControls(), new Panel(), new Panel()];
  return createApiPage({
    overview,
    endpoint: "round",
    buildQuery: () => readUrlParameters("n"),
    controls: renderToolbar(controls.elements),
    contents: [timelinePanel.element, durationPanel.element],
    syncControls: controls.syncControls,
    renderResponse({ lengths_s: durations, ...round }) {
      timelinePanel.render(`Round ${round.round}`, round, (width) =>
        renderTimeline(width, round, (id) => buildExplainUrl(id, round.round)),
      );
      durationPanel.render(durations.length > 0 && "Length of each round", [durations, round.round], (width) =>
        renderRoundDurations(width, durations, round.round, (roundNumber) => buildUpdatedUrl({ n: roundNumber })),
      );
    },
  });
}

/** Create the page with the learning view of the run in `overview`. */
export function createLearningPage(overview) {
  const view = createLearningView(updateSelection, buildExplainUrl);
  const buildQuery = () => readUrlParameters("n", "subnode", "metric");
  const renderResponse = (learning, overview) =>
    view.render(learning, overview, { ...buildQuery(), ...readUrlParameters("zoom") });
  return createApiPage({ overview, endpoint: "learning", buildQuery, contents: view.elements, renderResponse });
}

/** Create the page with the map and the round slider for the run in `overview`. */
export function createMapPage(overview) {
  const selectSubnode = (subnode) => updateSelection({ subnode });
  const [roundControls, view] = [
    createRoundControls(() => getUrlParameters().get("subnode")),
    createMapView(selectSubnode, buildExplainUrl),
  ];
  const [subnodePicker, showAllButton] = [
    createAutocomplete("Subnode", "type or click a dot", selectSubnode),
    createButton("Show all", () => selectSubnode(null)),
  ];
  // The slider replaces the current history entry instead of adding one per round.
  const slider = createRoundSlider((roundNumber) => (replaceUrlParameters({ n: roundNumber }), page.navigate()));
  const page = createApiPage({
    overview,
    endpoint: "map",
    buildQuery: () => readUrlParameters("n", "subnode"),
    controls: renderToolbar(subnodePicker.element, showAllButton.element, slider.element, roundControls.elements),
    contents: view.element,
    syncControls(response, overview) {
      subnodePicker.setState(
        overview.subnodes.map(({ id }) => id),
        getUrlParameters().get("subnode") ?? "",
      );
      showAllButton.setEnabled(getUrlParameters().has("subnode"));
      roundControls.syncControls(response, overview);
      slider.setState(response?.round ?? overview.round, overview.round);
    },
    renderResponse: (response, overview) => view.render(response, getUrlParameters().get("subnode"), overview),
  });
  return page;
}

/** Create the page that explains the decisions for one subnode and round of the run in `overview`. */
export function createExplainPage(overview) {
  const [roundControls, subnodePicker] = [
    createRoundControls(),
    createAutocomplete("Subnode", "", (subnode) => updateSelection({ subnode })),
  ];
  const [answerContainer, curveLink] = [createHtml("div"), createHtml("a", {}, "Its curve")];
  const buildQuery = (overview) => ({
    subnode: getUrlParameters().get("subnode") ?? overview.subnodes[0]?.id,
    ...readUrlParameters("n"),
  });
  let renderedCacheKey = null;
  return createApiPage({
    overview,
    endpoint: "explain",
    buildQuery,
    controls: renderToolbar(subnodePicker.element, roundControls.elements, curveLink),
    contents: answerContainer,
    syncControls(response, overview) {
      subnodePicker.setState(
        overview.subnodes.map(({ id }) => id),
        buildQuery(overview).subnode,
      );
      roundControls.syncControls(response, overview);
      curveLink.href = buildRunUrl({ view: "learning", subnode: buildQuery(overview).subnode });
    },
    renderResponse(response) {
      if (renderedCacheKey !== JSON.stringify(response))
        setChildren(
          answerContainer,
          renderExplanation(response.subnode, response.answers, (offset) => buildRunUrl({ at: offset })),
        );
      renderedCacheKey = JSON.stringify(response);
    },
  });
}
