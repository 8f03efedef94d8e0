// The ladder's filters. Each change is written to the URL, from which the controls and the ladder are updated.

import { createAutocomplete, createButton, createTextInput } from "./controls.js";
import { createHtml, setChildren } from "./dom.js";
import { abbreviateNames } from "./format.js";
import { MANAGEMENT_NODE } from "./lanes.js";
import { buildUpdatedUrl, getUrlParameters, navigateTo } from "./navigation.js";

export const FILTER_PARAMETERS = ["node", "round", "message", "mode", "step", "radio"];
const DELIVERY_MODES = ["unicast", "multicast", "broadcast"];

/** Write the filter `changes` to the URL. The scroll position is preserved unless they select rounds. */
export const applyFilter = (changes) =>
  changes.round
    ? navigateTo(buildUpdatedUrl({ ...changes, at: null }))
    : navigateTo(buildUpdatedUrl(changes), { keepScrollPosition: true });

const isFilterActive = (key, value) => getUrlParameters().getAll(key).includes(value);

function toggleFilter(key, value) {
  const remainingValues = getUrlParameters()
    .getAll(key)
    .filter((activeValue) => activeValue !== value);
  applyFilter({ [key]: isFilterActive(key, value) ? remainingValues : [...remainingValues, value] });
}

/** Create the filter controls and the chips that show the active node and message filters. */
export function createFilterBar() {
  const createAutocompleteFilter = (label, key) =>
    createAutocomplete(label, "all", (value) => isFilterActive(key, value) || toggleFilter(key, value));
  const createTextFilter = (label, key, placeholder) => ({
    key,
    ...createTextInput(label, { class: key, placeholder }, (text) => applyFilter({ [key]: text })),
  });
  const createToggleFilter = (key, value, text, properties) => ({
    key,
    value,
    ...createButton(text, () => toggleFilter(key, value), properties),
  });

  const [nodeFilter, messageFilter] = [
    createAutocompleteFilter("Node", "node"),
    createAutocompleteFilter("Message", "message"),
  ];
  const textFilters = [createTextFilter("Round", "round", "3 or 3-7"), createTextFilter("Step", "step", "S702-S904")];
  const radioFilter = createToggleFilter("radio", "only", "Radio only", { title: "Hide the management node" });
  const modeFilters = DELIVERY_MODES.map((mode) =>
    createToggleFilter("mode", mode, [createHtml("i", { class: "shaft" }), mode], { class: `key ${mode}` }),
  );
  const clearButton = createButton("Clear", () =>
    applyFilter(Object.fromEntries(FILTER_PARAMETERS.map((key) => [key, null]))),
  );
  // The chips are in a separate row, so that adding one does not shift the control under the pointer.
  const chips = createHtml("div", { class: "toolbar chips" });

  function navigate() {
    for (const { key, setState } of textFilters) setState(getUrlParameters().getAll(key).join(","));
    for (const { key, value, element } of [...modeFilters, radioFilter])
      element.ariaPressed = String(isFilterActive(key, value));
    clearButton.setEnabled(FILTER_PARAMETERS.some((key) => getUrlParameters().has(key)));
    const renderChips = (key) =>
      [...abbreviateNames(getUrlParameters().getAll(key), 30)].map(([value, label]) =>
        createHtml(
          "button",
          { class: "chip", title: `Remove ${value}`, onclick: () => toggleFilter(key, value) },
          createHtml("bdi", {}, label),
          " ×",
        ),
      );
    setChildren(chips, renderChips("node"), renderChips("message")).hidden = !chips.children.length;
  }

  function update({ centrals: centralNodes, subnodes, names: messageNames, direct: isDirectTopology }) {
    nodeFilter.setState([...centralNodes, MANAGEMENT_NODE, ...subnodes.map(({ id }) => id)]);
    messageFilter.setState(messageNames);
    radioFilter.element.hidden = isDirectTopology;
  }

  const controls = [nodeFilter, messageFilter, ...textFilters, ...modeFilters, radioFilter, clearButton].map(
    ({ element }) => element,
  );
  return { controls, chips, navigate, update };
}
