// Renders the ladder diagram. Labels are placed in the two gaps beside the central nodes; every arrow crosses one.

import { createHtml, setChildren } from "./dom.js";
import { abbreviateNames, formatBytes, formatCount } from "./format.js";
import { MANAGEMENT_NODE, formatCentralNodeName, isSubnode } from "./lanes.js";

const MIN_PAYLOAD_BYTES = 1000;
const MIN_WIDE_LAYOUT_PX = 860;
const MIN_TWO_LINE_PITCH_PX = 31;
const CELL_LANE_WIDTH_PX = 64;
const ROUND_HEADING_PX = 24;
const CHARACTER_WIDTH_PX = 6.8;
const formatPixels = (value) => `${value}px`;
const isBackhaul = (row) => row.kind === "message" && [row.source, row.destinations[0]].includes(MANAGEMENT_NODE);
const buildSpanStyle = (from, to) => ({ left: formatPixels(from), width: formatPixels(to - from) });
const clamp = (min, value, max) => Math.max(min, Math.min(max, value));

// Leave retained children attached: detaching an element removes its focus and cancels a click in progress.
function replaceInPlace(parent, children) {
  const retained = new Set(children);
  for (const child of [...parent.children]) if (!retained.has(child)) child.remove();
  let nextChild = parent.firstChild;
  for (const child of children) {
    if (child === nextChild) nextChild = nextChild.nextSibling;
    else parent.insertBefore(child, nextChild);
  }
}

/** A sequence diagram with one row per trace line. `onRow` and `onLane` receive the selected row or lane. */
export class Ladder {
  constructor({ onRow, onLane, onResize }) {
    Object.assign(this, {
      onRow,
      onLane,
      rows: [],
      centralNodes: [],
      lanes: [],
      selectedRow: null,
      rowElements: new Map(),
    });
    this.header = createHtml("div", { class: "lanes" });
    this.lifelines = createHtml("div", { class: "lifelines" });
    this.list = createHtml("div", { class: "rows" });
    this.footer = createHtml("p", { class: "note" });
    this.element = createHtml(
      "div",
      { class: "ladder" },
      this.header,
      createHtml("div", { class: "body" }, this.lifelines, this.list),
      this.footer,
    );
    new ResizeObserver(() => (this.#updateLayout(), onResize?.())).observe(this.element);
  }

  setLanes(centralNodes, lanes, hideManagementNode) {
    Object.assign(this, { centralNodes, lanes, hideManagementNode });
    this.#updateLayout();
  }

  /** Return the selected row if visible, or else the first visible row, with its `gap` in pixels from the top. */
  getScrollAnchor(minGap = 0) {
    const visibleHeight = this.element.clientHeight - this.header.offsetHeight;
    const getViewportOffset = (row) => this.rowElements.get(row)?.offsetTop - this.element.scrollTop;
    const row = [this.selectedRow, ...this.rows].find(
      (row) => getViewportOffset(row) >= minGap && getViewportOffset(row) < visibleHeight,
    );
    return row && { row, gap: getViewportOffset(row) };
  }

  scrollTo({ row, gap }) {
    this.element.scrollTop = this.rowElements.get(row).offsetTop - gap;
  }

  /** Display `rows`. Retained rows reuse their elements, and the top visible one keeps its viewport position. */
  setRows(rows) {
    const top = this.element.scrollTop;
    const retained = new Set(rows);
    const anchor = this.rows
      .filter((row) => retained.has(row))
      .map((row) => this.rowElements.get(row))
      .find((element) => element?.offsetTop >= top);
    const previousAnchorTop = anchor?.offsetTop;
    this.rows = rows;
    if (!this.layoutKey) return; // #updateLayout renders the rows once the element has a width
    this.rowElements = new Map(rows.map((row) => [row, this.rowElements.get(row) ?? this.#renderRow(row)]));
    const renderRoundHeading = (row) =>
      createHtml("div", { class: "round" }, createHtml("span", {}, row.round ? `Round ${row.round}` : "Start"));
    const elements = rows.flatMap((row, index) => [
      row.round !== rows[index - 1]?.round && renderRoundHeading(row),
      this.rowElements.get(row),
    ]);
    replaceInPlace(this.list, elements.filter(Boolean));
    if (anchor) this.element.scrollTop = top + anchor.offsetTop - previousAnchorTop;
  }

  selectRow(row) {
    this.rowElements.get(this.selectedRow)?.classList.remove("chosen");
    this.selectedRow = row;
    this.rowElements.get(row)?.classList.add("chosen");
    this.onRow(row);
  }

  /** Clear the selection. If the focus was in the pane that this closes, return it to the row. */
  clearSelection() {
    if (document.activeElement.closest(".detail"))
      this.rowElements.get(this.selectedRow)?.focus({ preventScroll: true });
    this.selectRow(null);
  }

  // Only one row is a tab stop, so that Tab leads from the lanes to a visible row, and from there to the pane.
  #updateTabStop() {
    const hasFocus = this.list.contains(document.activeElement);
    this.tabStop?.setAttribute("tabindex", -1);
    this.tabStop = hasFocus
      ? document.activeElement
      : this.rowElements.get(this.getScrollAnchor(ROUND_HEADING_PX)?.row);
    this.tabStop?.setAttribute("tabindex", 0);
  }

  /** Handle a keydown `event`: arrow keys move the selection, from the first visible row, and Escape clears it. */
  handleKeyDown(event) {
    if (event.key === "Escape") return this.clearSelection();
    if (event.key === "Tab") return this.#updateTabStop();
    const direction = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!direction || event.target.matches("select, input:not([type=checkbox])")) return;
    const index = this.rows.indexOf(this.selectedRow);
    const nextRow = index < 0 ? this.getScrollAnchor()?.row : this.rows[index + direction];
    event.preventDefault();
    if (!nextRow) return;
    this.selectRow(nextRow);
    this.rowElements.get(nextRow).focus({ preventScroll: true });
    this.rowElements.get(nextRow).scrollIntoView({ block: "nearest" });
  }

  #updateLayout() {
    const availableWidth = this.element.clientWidth;
    const layoutKey = JSON.stringify([availableWidth, this.centralNodes, this.lanes, this.hideManagementNode]);
    if (layoutKey === this.layoutKey || !availableWidth) return;
    this.layoutKey = layoutKey;
    const laneCount = Math.max(this.lanes.length, 1);
    this.isNarrow = availableWidth < MIN_WIDE_LAYOUT_PX;
    this.managementNodeX = this.isNarrow ? 56 : 150;
    this.firstCentralX =
      this.managementNodeX + (this.hideManagementNode ? 0 : this.isNarrow ? 30 : Math.max(190, availableWidth * 0.15));
    this.cellPitch = this.isNarrow || this.centralNodes.length > 4 ? 22 : CELL_LANE_WIDTH_PX;
    const getCentralX = (index) => this.firstCentralX + index * this.cellPitch;
    this.lastCentralX = getCentralX(this.centralNodes.length - 1);
    const labelWidth = this.isNarrow ? availableWidth * 0.25 : Math.max(400, availableWidth * 0.36);
    const pitch = clamp(
      laneCount <= 6 ? MIN_TWO_LINE_PITCH_PX : 17,
      (availableWidth - this.lastCentralX - labelWidth) / laneCount,
      124,
    );
    const minLabelWidth = this.centralNodes.length > 4 ? 280 : 24;
    const width = Math.max(availableWidth, this.lastCentralX + minLabelWidth + pitch * laneCount);
    this.firstSubnodeX = width - 12 - pitch * (laneCount - 0.5);
    const lanes = [
      ...(this.hideManagementNode
        ? []
        : [{ name: MANAGEMENT_NODE, members: [MANAGEMENT_NODE], x: this.managementNodeX, isServer: true }]),
      ...this.centralNodes.map((node, index) => ({
        name: formatCentralNodeName(node),
        members: [node],
        x: getCentralX(index),
        isServer: true,
      })),
      ...this.lanes.map((lane, index) => ({ ...lane, x: this.firstSubnodeX + index * pitch })),
    ];
    this.laneByNode = new Map(lanes.flatMap((lane) => lane.members.map((member) => [member, lane])));
    this.laneByGroup = new Map(lanes.filter((lane) => "group" in lane).map((lane) => [lane.group, lane]));
    this.labels = abbreviateNames([...this.laneByNode.keys()], 24);
    this.element.classList.toggle("narrow", this.isNarrow);
    this.header.style.minWidth = this.list.style.minWidth = formatPixels(width);
    this.#renderHeader(lanes, pitch);
    setChildren(
      this.lifelines,
      lanes.map(({ x, members }) =>
        createHtml("i", { class: members.length > 1 && "folded", style: { left: formatPixels(x) } }),
      ),
    );
    this.#rerenderRows();
  }

  #renderHeader(lanes, pitch) {
    const maxLabelWidth =
      Math.max(0, ...this.lanes.flatMap(({ name, subtitle }) => [name.length, subtitle.length])) * CHARACTER_WIDTH_PX;
    const isVertical = (lane) => (lane.isServer ? this.cellPitch < CELL_LANE_WIDTH_PX : maxLabelWidth + 18 > pitch);
    const renderLaneTitle = (lane) =>
      createHtml(
        "button",
        {
          class: `lane ${lane.isServer ? "server" : lane.isAttacker ? "failure" : ""} ${isVertical(lane) ? "upright" : ""}`,
          title: lane.subtitle ? `${lane.name}, ${lane.subtitle}` : lane.members[0],
          style: {
            left: formatPixels(lane.x),
            maxWidth: lane.isServer || isVertical(lane) ? "" : formatPixels(pitch - 4),
          },
          onclick: () => this.onLane?.(lane),
        },
        createHtml("bdi", {}, lane.name),
        lane.subtitle && pitch >= MIN_TWO_LINE_PITCH_PX && createHtml("small", {}, lane.subtitle),
      );
    const height = lanes.some(isVertical)
      ? clamp(this.cellPitch < CELL_LANE_WIDTH_PX ? 114 : 46, 26 + maxLabelWidth, 130)
      : 52;
    this.element.style.setProperty("--header-height", formatPixels(height));
    setChildren(this.header, createHtml("span", { class: "time" }, "time (s)"), lanes.map(renderLaneTitle));
  }

  #rerenderRows() {
    const [rows, top] = [this.rows, this.element.scrollTop];
    const focusedRow = rows.find((row) => this.rowElements.get(row) === document.activeElement);
    [this.rows, this.rowElements] = [[], new Map()];
    this.setRows(rows);
    this.element.scrollTop = top;
    this.rowElements.get(focusedRow)?.focus({ preventScroll: true });
  }

  #renderRow(row) {
    const deliveryOutcome = row.repair ? "repair" : row.lost && "lost";
    const style =
      row.kind === "event"
        ? "event"
        : deliveryOutcome
          ? `unicast ${deliveryOutcome}`
          : isBackhaul(row)
            ? "backhaul"
            : row.mode;
    return createHtml(
      "button",
      {
        class: `row ${style} ${row.bytes >= MIN_PAYLOAD_BYTES ? "payload" : ""} ${row === this.selectedRow ? "chosen" : ""}`,
        tabindex: -1,
        onclick: () => this.selectRow(row),
      },
      createHtml("span", { class: "time" }, row.time.toFixed(3)),
      createHtml("span", { class: "step" }, row.step),
      row.kind === "event" ? this.#renderEvent(row) : this.#renderArrow(row),
    );
  }

  // A node without a lane, such as a subnode that the filter excludes, is placed at the left edge of the subnode
  // lanes.
  #getLaneXs(row, nodes) {
    // A subnode may have changed its group since `row`.
    const groupByNode = new Map(this.laneByGroup.size ? row.groups : []);
    const getLane = (node) => this.laneByGroup.get(groupByNode.get(node)) ?? this.laneByNode.get(node);
    return [...new Set(nodes.map((node) => (this.laneByNode.has(node) ? getLane(node).x : this.firstSubnodeX - 12)))];
  }

  #getReceiverXs(row) {
    return this.#getLaneXs(
      row,
      row.destinations.filter((node) => this.laneByNode.has(node)),
    );
  }

  #renderArrow(row) {
    const senders = this.#getLaneXs(row, row.sources ?? [row.source]);
    const senderX = Math.max(...senders);
    const receivers = this.#getReceiverXs(row);
    const endpoints = receivers.length ? receivers : [this.firstSubnodeX - 12];
    const backhaul = isBackhaul(row);
    return [
      createHtml("i", {
        class: "shaft",
        style: buildSpanStyle(
          Math.min(senderX, ...endpoints.map((x) => x + 4)),
          Math.max(senderX, ...endpoints.map((x) => x - 4)),
        ),
      }),
      row.sources && senders.map((x) => createHtml("i", { class: "sender", style: { left: formatPixels(x) } })),
      endpoints.map((x) =>
        createHtml("i", { class: `tip ${x < senderX ? "left" : "right"}`, style: { left: formatPixels(x) } }),
      ),
      this.#renderLabel(row, {
        left: formatPixels((backhaul ? this.managementNodeX : this.lastCentralX) + 14),
        right: "4px",
      }),
    ];
  }

  #renderEvent(row) {
    const [sourceX] = this.#getLaneXs(row, [row.source]);
    const relatedXs = this.#getReceiverXs(row).filter((x) => x !== sourceX);
    return [
      createHtml("i", {
        class: "shaft",
        style: buildSpanStyle(
          Math.min(sourceX, this.lastCentralX + 14),
          Math.max(sourceX, this.lastCentralX + 14, ...relatedXs),
        ),
      }),
      createHtml("i", { class: "origin", style: { left: formatPixels(sourceX) } }),
      relatedXs.map((x) => createHtml("i", { class: "about", style: { left: formatPixels(x) } })),
      this.#renderLabel(
        row,
        this.isNarrow
          ? { left: formatPixels(this.lastCentralX + 14), right: "4px" }
          : buildSpanStyle(this.lastCentralX + 14, this.firstSubnodeX - 14),
      ),
    ];
  }

  #renderLabel(row, style) {
    const subnodes = [...(row.sources ?? [row.source]), ...row.destinations].filter(isSubnode);
    const hasDedicatedLanes =
      this.lanes.length <= 6 &&
      !this.laneByGroup.size &&
      subnodes.every((node) => this.laneByNode.get(node)?.members.length === 1);
    const subnodeLabel =
      subnodes.length === 1 ? (this.labels.get(subnodes[0]) ?? subnodes[0]) : formatCount(subnodes.length, "subnode");
    const summary = [row.summary, row.bytes >= MIN_PAYLOAD_BYTES && formatBytes(row.bytes)].filter(Boolean).join(", ");
    const text = createHtml(
      "span",
      { title: `${row.message} ${summary}` },
      createHtml(
        "b",
        { style: isBackhaul(row) && { minWidth: formatPixels(this.lastCentralX - this.managementNodeX - 7) } },
        row.message,
      ),
      row.delivery && row.delivery !== "unicast" && createHtml("span", { class: "mode" }, row.delivery),
      !hasDedicatedLanes &&
        subnodes.length > 0 &&
        row.message !== "Selection" &&
        createHtml("bdi", { class: "who" }, subnodeLabel),
      createHtml("bdi", { class: "summary" }, summary),
    );
    return createHtml("span", { class: "label", style }, text);
  }
}
