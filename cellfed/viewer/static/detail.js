// The pane beside the ladder, which shows a trace line's decoded fields or a merged lane's members.

import { createHtml, renderTable, renderTruncatedList, setChildren } from "./dom.js";
import { formatBytes, formatCount, formatSeconds } from "./format.js";

const MAX_LISTED_VALUES = 40;
const MAX_TABLE_ROWS = 200;
// These lists are by block or by cell, and may have as many values as there are subnodes.
const LAYOUT_FIELDS = ["free_blocks", "sites", "azimuths_deg"];
const isObject = (value) => value !== null && typeof value === "object";
const isBranch = (value) => isObject(value) && (!Array.isArray(value) || value.some(isObject));

function renderLeaf(value) {
  if (Array.isArray(value)) {
    const renderItem = (item, index) => [createHtml("bdi", {}, renderLeaf(item), index < value.length - 1 && ","), " "];
    return renderTruncatedList(value, MAX_LISTED_VALUES, renderItem);
  }
  if (value === null) return "–";
  return typeof value === "number" && !Number.isInteger(value) ? String(Number(value.toPrecision(5))) : String(value);
}

function renderTree(entries) {
  const renderEntry = ([key, value]) =>
    createHtml(
      "div",
      { class: isBranch(value) && "branch" },
      createHtml("dt", {}, key),
      createHtml("dd", {}, isBranch(value) ? renderTree(Object.entries(value)) : renderLeaf(value)),
    );
  return createHtml("dl", {}, renderTruncatedList(entries, MAX_LISTED_VALUES, renderEntry));
}

// Render `columns`, which are [name, values] pairs parallel to `subnodes`, with one row per subnode.
function renderSubnodeTable(title, subnodes, columns) {
  const renderCell = (value) => (Array.isArray(value) ? value.map(renderLeaf).join(", ") : renderLeaf(value));
  const buildCells = (id, index) => [
    createHtml("bdi", {}, id),
    ...columns.map(([, values]) => renderCell(values[index])),
  ];
  const container = createHtml("div");
  function showRows(rowCount) {
    const moreButton = createHtml(
      "button",
      { class: "more", onclick: () => showRows(10 * rowCount) },
      `and ${subnodes.length - rowCount} more`,
    );
    const table = renderTable(
      ["subnode", ...columns.map(([name]) => name)],
      subnodes.slice(0, rowCount).map(buildCells),
    );
    return setChildren(container, createHtml("h3", {}, title), table, subnodes.length > rowCount && moreButton);
  }
  return columns.length > 0 && showRows(MAX_TABLE_ROWS);
}

// Return the entries of `row.fields` other than lists with one value per subnode, and tables of those lists.
function splitParallelLists({ message, destinations, fields: { granted, ...fields } }) {
  const subnodes =
    (Array.isArray(fields.subnodes) && fields.subnodes) || (Array.isArray(fields.staleness) && destinations);
  if (!subnodes) return [Object.entries(fields), []];
  const isColumn = ([key, values]) =>
    values?.length === subnodes.length &&
    Array.isArray(values) &&
    typeof values[0] !== "string" &&
    !LAYOUT_FIELDS.includes(key);
  const columns = Object.entries(fields).filter(isColumn);
  const selectedIds = new Set(destinations);
  const selectionColumn = ["selected", subnodes.map((id) => (selectedIds.has(id) ? "yes" : ""))];
  return [
    Object.entries(fields).filter((entry) => !isColumn(entry) && !(entry[0] === "subnodes" && columns.length)),
    [
      renderSubnodeTable("Granted", destinations, Object.entries(granted ?? {})),
      message === "Selection"
        ? renderSubnodeTable("The policy's inputs", subnodes, [selectionColumn, ...columns])
        : renderSubnodeTable("By subnode", subnodes, columns),
    ],
  ];
}

/** The detail pane. Its close button calls `onClose`. */
export class DetailPane {
  constructor(onClose) {
    this.element = createHtml("aside", { class: "detail", hidden: true });
    this.onClose = onClose;
  }

  render(title, ...children) {
    const closeButton = createHtml("button", { class: "close", "aria-label": "Close", onclick: this.onClose }, "×");
    setChildren(this.element, closeButton, createHtml("h2", {}, title), children).hidden = false;
  }

  showLane({ name, subtitle, members }, onSelect) {
    const renderMember = (id) =>
      createHtml(onSelect ? "button" : "bdi", { onclick: onSelect && (() => onSelect(id)) }, id);
    const hint = `These subnodes share the lane.${onSelect ? " Select one to show it in a separate lane." : ""}`;
    this.render(
      `${name} (${subtitle})`,
      createHtml("p", { class: "note" }, hint),
      createHtml("div", { class: "members" }, members.map(renderMember)),
    );
  }

  showRow(row, ...links) {
    if (!row) return void (this.element.hidden = true);
    const isMessage = row.kind === "message";
    const attributes = [
      ["step", row.step],
      ["round", row.round],
      ["time", `${row.time} s`],
      [isMessage ? "from" : "at", row.sources ?? row.source],
      [isMessage ? "to" : "concerns", row.destinations.length ? row.destinations : ""],
      ["for", row.passed_on_for ?? ""],
      ["delivery", row.delivery],
      [
        "size",
        isMessage ? formatBytes(row.bytes) + (row.bytes >= 1000 ? ` (${formatCount(row.bytes, "byte")})` : "") : "",
      ],
      ["airtime", row.airtime_s ? formatSeconds(row.airtime_s) : ""],
      ["MCS", row.mcs ?? ""],
      ["transport blocks", row.transport_blocks ?? ""],
      ["HARQ retransmissions", row.harq_retransmissions ?? ""],
      ["energy", row.energy_j ? `${renderLeaf(row.energy_j)} J` : ""],
    ];
    const [fields, tables] = splitParallelLists(row);
    this.render(
      row.message,
      createHtml("p", { class: "note" }, row.summary),
      renderTree(attributes.filter(([, value]) => value !== "")),
      links,
      fields.length > 0 && [createHtml("h3", {}, "Fields"), createHtml("div", { class: "fields" }, renderTree(fields))],
      tables,
    );
  }
}
