// DOM construction. String children become text nodes, so no name is ever parsed as markup.

function initializeElement(element, properties, children) {
  for (const [key, value] of Object.entries(properties)) {
    if (value === null || value === undefined || value === false) continue;
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (key === "style") Object.assign(element.style, value);
    else element.setAttribute(key, value);
  }
  return setChildren(element, children);
}

/** Replace the children of `element` and return it. Arrays are flattened; falsy values except 0 are skipped. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** Create an HTML element. `properties` holds attributes, a `style` object and `on...` event listeners. */
export const createHtml = (tag, properties = {}, ...children) =>
  initializeElement(document.createElement(tag), properties, children);

/** Create an SVG element, with the same parameters as `createHtml`. */
export const createSvg = (tag, properties = {}, ...children) =>
  initializeElement(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);

/** Return a paragraph of secondary `text`. */
export const renderNote = (text) => createHtml("p", { class: "note" }, text);

/** Return a static card with the heading `title`. */
export const renderCard = (title, ...children) =>
  createHtml("section", { class: "card" }, createHtml("h2", {}, title), children);

/** Return a legend for `entries` of [CSS class, label]. */
export const renderLegend = (entries) =>
  createHtml(
    "p",
    { class: "legend" },
    entries.map(([kind, label]) => createHtml("span", {}, createHtml("i", { class: `swatch ${kind}` }), label)),
  );

/** Return a scrollable table with `headings` and `rows` of cells. */
export function renderTable(headings, rows) {
  const createRowRenderer = (tag) => (cells) =>
    createHtml(
      "tr",
      {},
      cells.map((cell) => createHtml(tag, {}, cell)),
    );
  const tableElement = createHtml(
    "table",
    {},
    createHtml("thead", {}, createRowRenderer("th")(headings)),
    createHtml("tbody", {}, rows.map(createRowRenderer("td"))),
  );
  return createHtml("div", { class: "scrolling" }, tableElement);
}

/** Render the first `maxCount` of `items`, and a button that expands to ten times as many further items. */
export function renderTruncatedList(items, maxCount, renderItem) {
  if (items.length <= maxCount) return items.map(renderItem);
  const renderRemainingItems = () =>
    renderTruncatedList(items.slice(maxCount), 10 * maxCount, (item, index) => renderItem(item, maxCount + index));
  const onclick = () => moreButton.replaceWith(setChildren(new DocumentFragment(), renderRemainingItems()));
  const moreButton = createHtml("button", { class: "more", onclick }, `and ${items.length - maxCount} more`);
  return [items.slice(0, maxCount).map(renderItem), moreButton];
}

/** A persistent card. Its contents are rendered for its width instead of scaled, so the font size is constant. */
export class Panel {
  constructor(...controls) {
    this.heading = createHtml("h2");
    this.body = createHtml("div", { class: "contents" });
    this.element = createHtml(
      "section",
      { class: "card", hidden: true },
      createHtml("header", {}, this.heading, controls),
      this.body,
    );
    new ResizeObserver(() => this.width !== this.body.clientWidth && this.#renderBody()).observe(this.element);
  }

  /**
   * Display `renderContents(width)`, or hide the panel if `title` is falsy. The contents are rendered again only when
   * `data` or the width changes, so an expanded list stays expanded.
   */
  render(title, data, renderContents) {
    const cacheKey = JSON.stringify(data);
    this.element.hidden = !title;
    this.heading.textContent = title || "";
    if (cacheKey === this.cacheKey) return;
    Object.assign(this, { cacheKey, renderContents });
    this.#renderBody();
  }

  #renderBody() {
    this.width = this.body.clientWidth;
    if (!this.width || !this.renderContents) return;
    const focusedHref = this.body.contains(document.activeElement) && document.activeElement.getAttribute("href");
    setChildren(this.body, this.renderContents(this.width));
    const links = focusedHref ? [...this.body.querySelectorAll("a")] : [];
    links.find((link) => link.getAttribute("href") === focusedHref)?.focus({ preventScroll: true });
  }
}
