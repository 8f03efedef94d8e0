// The map view of the viewer and the report: cells and subnodes in one round, a table of cells, and the handovers.

import { computeExtent, createLinearScale, renderFigure, renderTooltip, renderXAxis, renderYAxis } from "./chart.js";
import { MODEL_TYPES } from "./curves.js";
import { Panel, createHtml, createSvg, renderLegend, renderNote, renderTable, renderTruncatedList } from "./dom.js";
import { abbreviateNames, formatCount, formatNumber, formatPercent } from "./format.js";

const MARGIN = { left: 52, right: 8, top: 8, bottom: 34 };
const MAX_HEIGHT_PX = 520;
const MAX_LABELLED_SUBNODES = 24;
const MAX_LISTED_HANDOVERS = 12;
const LINK_QUALITIES = [
  { kind: "good", minSinrDb: 13, description: "SINR 13 dB or more" },
  { kind: "fair", minSinrDb: 0, description: "0 to 13 dB" },
  { kind: "poor", minSinrDb: -Infinity, description: "under 0 dB" },
];
const formatDecibels = (value) => (value === null ? "–" : `${value.toFixed(1)} dB`);

const computeHexagonVertices = ({ x_m: x, y_m: y }, radius) =>
  [1, 3, 5, 7, 9, 11].map((step) => [
    x + radius * Math.cos((step * Math.PI) / 6),
    y + radius * Math.sin((step * Math.PI) / 6),
  ]);

// Both axes have the same metres per pixel. `bounds` is the same in every round, so the scales are constant.
function createMapScales(width, bounds) {
  const [xExtent, yExtent] = [0, 1].map((axis) => computeExtent(bounds.map((point) => point[axis])));
  const [plotWidth, getPaddedSpan] = [width - MARGIN.left - MARGIN.right, ([low, high]) => 1.04 * (high - low)];
  const height = Math.min(MAX_HEIGHT_PX, (plotWidth * getPaddedSpan(yExtent)) / getPaddedSpan(xExtent));
  const metresPerPx = getPaddedSpan(yExtent) / height;
  const centerDomain = ([low, high], pixels) => [-1, 1].map((side) => (low + high + side * pixels * metresPerPx) / 2);
  return [
    createLinearScale(centerDomain(xExtent, plotWidth), [MARGIN.left, MARGIN.left + plotWidth]),
    createLinearScale(centerDomain(yExtent, height), [MARGIN.top + height, MARGIN.top]),
  ];
}

function renderMap(
  width,
  { radius_m: radius, bounds, sites, subnodes, members: memberCount, coverage, azimuths_deg: azimuths },
  selectedSubnode,
  selectSubnode,
  attackerIds,
) {
  const outline = coverage?.bounds ?? sites.flatMap((site) => computeHexagonVertices(site, radius));
  const [x, y] = createMapScales(width, [...outline, ...bounds]);
  const formatPoints = (path) => path.map(([east, north]) => `${x(east).toFixed(1)},${y(north).toFixed(1)}`).join(" ");
  const renderLink = (kind, from, to) =>
    createSvg("line", { class: `link ${kind}`, x1: x(from.x_m), y1: y(from.y_m), x2: x(to.x_m), y2: y(to.y_m) });
  const isCrowded = subnodes.length > MAX_LABELLED_SUBNODES || width < 480;
  const labels = abbreviateNames(
    subnodes.map(({ id }) => id),
    14,
  );

  const renderCell = (site) =>
    createSvg("polygon", {
      class: `cell ${site.is_lost ? "lost" : ""}`,
      points: formatPoints(computeHexagonVertices(site, radius)),
    });
  const gainRange = coverage && computeExtent(coverage.gain_db.flat());
  function renderCoverage({ bounds: [[west, south], [east, north]], gain_db: gains }) {
    const [low, high] = gainRange;
    const [stepX, stepY] = [(x(east) - x(west)) / (gains[0].length - 1), (y(south) - y(north)) / (gains.length - 1)];
    // A tile surrounds its grid point, and ends at the edge of the grid.
    const getSpan = (index, count) => [Math.max(index - 0.5, 0), Math.min(index + 0.5, count - 1)];
    function renderTile(gain, column, row) {
      const [[left, right], [bottom, top]] = [getSpan(column, gains[0].length), getSpan(row, gains.length)];
      return createSvg("rect", {
        x: x(west) + left * stepX,
        y: y(south) - top * stepY,
        width: (right - left) * stepX,
        height: (top - bottom) * stepY,
        opacity: ((gain - low) / (high - low || 1)).toFixed(2),
      });
    }
    const tiles = gains.flatMap((rowGains, row) => rowGains.map((gain, column) => renderTile(gain, column, row)));
    return createSvg("g", { class: "inert", fill: "var(--lifeline)", "shape-rendering": "crispEdges" }, tiles);
  }
  // The sectors of a site share its position, so each label lies along its sector's boresight.
  const getLabelOffset = (cell) => {
    const angle = (azimuths?.[cell] * Math.PI) / 180;
    return azimuths ? { x: 32 * Math.cos(angle), y: 4 - 22 * Math.sin(angle) } : { y: 18 };
  };
  function renderSectorBorder(site) {
    const angle = ((azimuths[site.cell] + 180 / new Set(azimuths).size) * Math.PI) / 180;
    const angleFromEdgeNormal = angle - (Math.round(angle / (Math.PI / 3)) * Math.PI) / 3;
    const length = (radius * Math.sqrt(3)) / 2 / Math.cos(angleFromEdgeNormal);
    const end = { x_m: site.x_m + length * Math.cos(angle), y_m: site.y_m + length * Math.sin(angle) };
    return createSvg("polyline", {
      class: "sector",
      points: formatPoints([site, end].map((point) => [point.x_m, point.y_m])),
    });
  }
  const renderSite = ({ cell, x_m: east, y_m: north, is_lost: isLost }) =>
    createSvg(
      "g",
      { class: `site inert ${isLost ? "lost" : "mean"}`, transform: `translate(${x(east)},${y(north)})` },
      createSvg("path", { d: "M0,-9L7,5H-7Z" }),
      sites.length <= 40 &&
        createSvg("text", { class: "glyph middle", ...getLabelOffset(cell) }, `cell ${cell}${isLost ? " (lost)" : ""}`),
    );

  const renderTrail = ({ id, trail: path }) =>
    createSvg("polyline", { class: `trail ${id === selectedSubnode ? "picked" : ""}`, points: formatPoints(path) });

  function renderSubnode(subnode) {
    const { id, cell, type, came_from: sourceCell, sinr_db: sinr } = subnode;
    const centre = { cx: x(subnode.x_m), cy: y(subnode.y_m) };
    const tooltipLines = [
      id,
      attackerIds.has(id) && "attacker",
      type,
      `cell ${cell}`,
      `${subnode.received_dbm} dBm, SINR ${formatDecibels(sinr)}`,
    ];
    const className = id === selectedSubnode ? "picked" : selectedSubnode ? "faint" : "";
    return createSvg(
      "g",
      {
        class: `subnode ${className}`,
        "aria-label": id,
        onclick: () => selectSubnode?.(id === selectedSubnode ? null : id),
      },
      renderTooltip(
        [...tooltipLines, sourceCell !== null && `handed over from cell ${sourceCell}`].filter(Boolean).join("\n"),
      ),
      renderLink(LINK_QUALITIES.find(({ minSinrDb }) => sinr >= minSinrDb).kind, subnode, sites[cell]),
      sourceCell !== null && [
        renderLink("handover", subnode, sites[sourceCell]),
        createSvg("circle", { class: "ring handover", ...centre, r: isCrowded ? 7 : 10 }),
      ],
      createSvg("circle", {
        class: `dot ${MODEL_TYPES.includes(type) ? type : "unchosen"}`,
        ...centre,
        r: isCrowded ? 4 : 6,
      }),
      attackerIds.has(id) && createSvg("circle", { class: "outline lost", ...centre, r: isCrowded ? 5.5 : 8 }),
      (!isCrowded || id === selectedSubnode) &&
        createSvg("text", { class: "name inert", x: centre.cx + 11, y: centre.cy + 4 }, labels.get(id)),
    );
  }

  const types = MODEL_TYPES.filter((type) => subnodes.some((subnode) => subnode.type === type));
  return [
    renderLegend([
      ...types.map((type) => [`${type} disc`, type]),
      ...LINK_QUALITIES.map(({ kind, description }) => [`${kind} stroke`, description]),
      ...(attackerIds.size ? [["lost hollow disc", "attacker"]] : []),
      ...(coverage
        ? [["unchosen", `the best site's gain, ${gainRange.map(formatNumber).join(" (blank) to ")} dB`]]
        : []),
      ...(sites.length > 1 ? [["handover stroke", "the cell that it has just left"]] : []),
    ]),
    renderFigure(
      "Map",
      width,
      y.start + MARGIN.bottom,
      coverage ? renderCoverage(coverage) : sites.map(renderCell),
      renderXAxis(x, y.start, y.start + 4, coverage ? "metres east" : "metres east of site 0"),
      renderYAxis(y, x.start - 4, x.start, formatNumber),
      azimuths && sites.map(renderSectorBorder),
      subnodes.map(renderTrail),
      createSvg(
        "g",
        { class: isCrowded && "crowded" },
        subnodes.filter(({ id }) => id !== selectedSubnode).map(renderSubnode),
      ),
      sites.map(renderSite),
      subnodes.filter(({ id }) => id === selectedSubnode).map(renderSubnode),
    ),
    subnodes.length < memberCount &&
      renderNote(`The first ${formatNumber(subnodes.length)} of ${formatCount(memberCount, "subnode")} are drawn.`),
  ];
}

const renderCellTable = (sites) => [
  renderTable(
    ["cell", "subnodes", "median SINR", "worst"],
    sites.map((site) => [
      `${site.cell}${site.is_lost ? " (lost)" : ""}`,
      site.members,
      formatDecibels(site.median_sinr_db),
      formatDecibels(site.worst_sinr_db),
    ]),
  ),
  renderNote("SINR is the downlink's, before fading."),
];

function renderHandoverList({ handovers, handover_count: handoverCount }, buildExplainUrl) {
  const renderHandover = ({ stage, round, subnode, text }) =>
    createHtml(
      "li",
      {},
      createHtml("b", {}, `Round ${stage}. `),
      createHtml("bdi", {}, subnode),
      `: ${text}. `,
      buildExplainUrl && createHtml("a", { href: buildExplainUrl(subnode, Math.max(round, 1)) }, "Why?"),
    );
  return [
    renderNote(handoverCount ? `${handoverCount} so far, the latest first.` : "None so far."),
    handovers.length < handoverCount &&
      renderNote(
        `Only the latest ${handovers.length} are listed. Choose an earlier round or one subnode for the others.`,
      ),
    createHtml("ol", { class: "handovers" }, renderTruncatedList(handovers, MAX_LISTED_HANDOVERS, renderHandover)),
  ];
}

/** Create the map view. The report omits `selectSubnode(id or null)` and `buildExplainUrl(subnode, round)`. */
export function createMapView(selectSubnode, buildExplainUrl) {
  const [mapPanel, cellPanel, handoverPanel] = Array.from({ length: 3 }, () => new Panel());
  function render({ round, map, counted: indexedFraction }, selectedSubnode, overview) {
    const attackerIds = new Set(overview.subnodes.filter((subnode) => subnode.is_attacker).map(({ id }) => id));
    const placeholderText =
      indexedFraction < 1
        ? `Counting: ${formatPercent(indexedFraction)} of the trace so far.`
        : "The trace has no positions.";
    mapPanel.render(`Cells in round ${round}`, [map ?? placeholderText, selectedSubnode], (width) =>
      map ? renderMap(width, map, selectedSubnode, selectSubnode, attackerIds) : renderNote(placeholderText),
    );
    cellPanel.render(map && "Links", map?.sites, () => map && renderCellTable(map.sites));
    const title = map?.sites.length > 1 && (selectedSubnode ? `Handovers of ${selectedSubnode}` : "Handovers");
    handoverPanel.render(title, map?.handovers, () => map && renderHandoverList(map, buildExplainUrl));
  }
  const sidebar = createHtml("div", { class: "stack" }, cellPanel.element, handoverPanel.element);
  return { element: createHtml("div", { class: "map-view" }, mapPanel.element, sidebar), render };
}
