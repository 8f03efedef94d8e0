// Form controls. Each is created once and updated with `setState`, which preserves its focus and partial input.

import { createHtml, setChildren } from "./dom.js";

const PLAYBACK_INTERVAL_MS = 300;

let datalistCount = 0;

const renderField = (label, ...controls) =>
  createHtml("label", { class: "field" }, createHtml("span", {}, label), controls);
const hasFocus = (input) => document.activeElement === input;
const areArraysEqual = (left, right) =>
  left.length === right.length && left.every((value, index) => value === right[index]);
// Remove line breaks, as a text input does, and surrounding whitespace.
const normalizeInputText = (value) => value.replace(/[\r\n]/g, "").trim();

/** Return a toolbar that contains `controls`. */
export const renderToolbar = (...controls) => createHtml("div", { class: "toolbar" }, controls);

function findMatch(text, values) {
  const lowerCaseText = text.toLowerCase();
  const candidates = values.filter((value) => normalizeInputText(value).toLowerCase().includes(lowerCaseText));
  const exactMatch = candidates.find((value) => normalizeInputText(value) === text);
  return (
    exactMatch ??
    candidates.find((value) => value.toLowerCase() === lowerCaseText) ??
    (candidates.length === 1 ? candidates[0] : null)
  );
}

/** Create a text input with suggestions. `onSelect` receives the value that the entered substring identifies. */
export function createAutocomplete(label, placeholder, onSelect) {
  let [values, selectedValue] = [[], ""];
  const datalist = createHtml("datalist", { id: `list-${(datalistCount += 1)}` });
  const input = createHtml("input", {
    list: datalist.id,
    class: "picker",
    placeholder,
    autocomplete: "off",
    spellcheck: "false",
  });
  function setValidationError(text) {
    input.setCustomValidity(text);
    input.title = text;
    if (text && hasFocus(input)) input.reportValidity();
  }
  input.addEventListener("input", () => setValidationError(""));
  // Clear the input on focus, because the browser suggests only the values that match its text.
  input.addEventListener("focus", () => input.validity.valid && (input.value = ""));
  input.addEventListener("blur", () => input.validity.valid && (input.value = selectedValue));
  input.addEventListener("change", () => {
    const text = input.value.trim();
    const value = text && findMatch(text, values);
    if (value === null) return setValidationError(`No single name matches “${text}”.`);
    input.value = "";
    if (value) onSelect(value);
  });
  function setState(newValues, value = "") {
    if (!areArraysEqual(newValues, values))
      setChildren(
        datalist,
        newValues.map((optionValue) => createHtml("option", { value: normalizeInputText(optionValue) })),
      );
    [values, selectedValue] = [newValues, value];
    input.placeholder = value || placeholder;
    if (!hasFocus(input) && input.validity.valid) input.value = value;
  }
  return { element: createHtml("span", {}, renderField(label, input), datalist), setState };
}

/**
 * Create a dropdown of [value, text] choices. `onSelect` receives the value. If the previous choices are a prefix of
 * the new ones, `setState` only appends options, so an open dropdown stays open.
 */
export function createDropdown(label, onSelect) {
  let values = [];
  const select = createHtml("select", { "aria-label": label, onchange: () => onSelect(values[select.selectedIndex]) });
  function setState(choices, selectedValue) {
    const newValues = choices.map(([value]) => value);
    if (!areArraysEqual(values, newValues.slice(0, values.length))) values = [...setChildren(select).options];
    select.append(...choices.slice(values.length).map(([, text]) => createHtml("option", {}, text)));
    values = newValues;
    if (values[select.selectedIndex] !== selectedValue) select.selectedIndex = values.indexOf(selectedValue);
  }
  return { element: renderField(label, select), setState };
}

/** Create an input with the attributes in `properties`. `onChange` receives the trimmed text. */
export function createTextInput(label, properties, onChange) {
  let isEdited = false;
  const input = createHtml("input", properties);
  input.addEventListener("input", () => (isEdited = true));
  input.addEventListener("blur", () => (isEdited = false));
  input.addEventListener("change", () => {
    isEdited = false;
    onChange(input.value.trim());
  });
  return {
    element: renderField(label, input),
    input,
    setState: (text) => isEdited || input.value === text || (input.value = text),
  };
}

/** Create a button that calls `onClick`. It uses `aria-disabled`, so it stays focusable while disabled. */
export function createButton(text, onClick, properties = {}) {
  const onclick = () => element.ariaDisabled !== "true" && onClick();
  const element = createHtml("button", { ...properties, onclick }, text);
  return { element, setEnabled: (isEnabled) => (element.ariaDisabled = String(!isEnabled)) };
}

/** Create a round slider with a play button. `onMove(roundNumber)` resolves when that round is rendered. */
export function createRoundSlider(onMove) {
  let playbackToken = null;
  const input = createHtml("input", { type: "range", min: 1, "aria-label": "Slide over the rounds" });
  const playButton = createButton("Play", () => (playbackToken ? stopPlayback() : startPlayback()), { class: "play" });
  input.addEventListener("input", () => (stopPlayback(), onMove(input.valueAsNumber)));
  function stopPlayback() {
    [playbackToken, playButton.element.textContent] = [null, "Play"];
  }
  async function startPlayback() {
    const token = (playbackToken = {});
    playButton.element.textContent = "Pause";
    let nextRound = (input.valueAsNumber % Number(input.max)) + 1;
    for (
      ;
      playbackToken === token && input.isConnected && nextRound <= Number(input.max);
      nextRound = input.valueAsNumber + 1
    ) {
      input.value = nextRound;
      await Promise.all([onMove(nextRound), new Promise((resolve) => setTimeout(resolve, PLAYBACK_INTERVAL_MS))]);
    }
    if (playbackToken === token) stopPlayback();
  }
  const setState = (roundNumber, lastRound) => Object.assign(input, { max: lastRound, value: roundNumber });
  return { element: createHtml("span", { class: "group slider" }, playButton.element, input), setState };
}

/** Create the round navigation controls. `onSelect` receives a round number, or null for the latest round. */
export function createRoundSelector(onSelect) {
  let displayedRound = 1;
  const roundInput = createTextInput("Round", { type: "number", min: 1 }, (text) => onSelect(text || null));
  const previousButton = createButton("‹", () => onSelect((displayedRound -= 1)), { "aria-label": "Previous round" });
  const nextButton = createButton("›", () => onSelect((displayedRound += 1)), { "aria-label": "Next round" });
  const latestButton = createButton("Latest", () => onSelect(null));
  function setState(roundNumber, lastRound, isLatest) {
    displayedRound = roundNumber;
    roundInput.setState(String(roundNumber));
    roundInput.input.max = lastRound;
    previousButton.setEnabled(roundNumber > 1);
    nextButton.setEnabled(roundNumber < lastRound);
    latestButton.setEnabled(!isLatest);
  }
  return {
    element: createHtml(
      "span",
      { class: "group" },
      [roundInput, previousButton, nextButton, latestButton].map(({ element }) => element),
    ),
    setState,
  };
}
