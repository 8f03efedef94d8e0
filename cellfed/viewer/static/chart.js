// Scales and axes for the SVG charts. One SVG unit is one pixel.

import { createSvg } from "./dom.js";
import { abbreviateNames, formatDirection, formatNumber } from "./format.js";

const CHARACTER_WIDTH_PX = 6.6;
// Above this max / min ratio, the first rounds' values would compress the later ones on a linear axis.
const MAX_LINEAR_RATIO = 25;

/** Return an SVG tooltip with `text`. */
export const renderTooltip = (text) => createSvg("title", {}, text);

/** Wrap `children` in a link to `href`, or in a plain group if `href` is empty. */
export const wrapInLink = (href, ...children) => createSvg(href ? "a" : "g", { href }, children);

/** Return a chart's root element of `width` by `height` pixels, with the accessible name `label`. */
export const renderFigure = (label, width, height, ...children) =>
  createSvg("svg", { class: "chart", width, height, role: "group", "aria-label": label }, children);

/** Return [min, max] of the finite `values`. */
export function computeExtent(values) {
  const finiteValues = values.filter(Number.isFinite);
  return [
    finiteValues.reduce((a, b) => Math.min(a, b), Infinity),
    finiteValues.reduce((a, b) => Math.max(a, b), -Infinity),
  ];
}

/** Return a function that maps [low, high] to the pixels [start, end], with `ticks` at least `minStep` apart. */
export function createLinearScale([low, high], [start, end], minStep = 0) {
  const span = high - low || Math.abs(high) || 1;
  const toPixel = (value) => start + ((value - low) / span) * (end - start);
  const roughStep = span / Math.max(2, Math.abs(end - start) / (end > start ? 70 : 32));
  const power = 10 ** Math.floor(Math.log10(roughStep));
  const step = Math.max(minStep, power * [1, 2, 5, 10].find((factor) => factor * power >= roughStep));
  const firstTickIndex = Math.ceil(low / step);
  const ticks = Array.from(
    { length: Math.floor((low + span) / step) - firstTickIndex + 1 },
    (_, index) => (firstTickIndex + index) * step,
  );
  return Object.assign(toPixel, { ticks, start, end });
}

function createLogScale([low, high], range) {
  const exponentScale = createLinearScale([Math.log10(low), Math.log10(high)], range, 1);
  const factors = high / low < 1000 ? [0.2, 0.5, 1, 2, 5] : [1];
  const ticks = [
    ...new Set(
      exponentScale.ticks.flatMap((exponent) => factors.map((factor) => +(factor * 10 ** exponent).toPrecision(1))),
    ),
  ];
  const toPixel = (value) => exponentScale(Math.log10(value));
  return Object.assign(toPixel, exponentScale, {
    ticks: ticks.filter((tick) => tick >= low && tick <= high),
    isLog: true,
  });
}

/** Return the grid lines from `top` to `bottom`, the tick labels and the `title` for the scale `x`. */
export function renderXAxis(x, top, bottom, title, formatTick = formatNumber) {
  const renderTick = (value) => [
    createSvg("line", { class: "grid", x1: x(value), x2: x(value), y1: top, y2: bottom }),
    createSvg("text", { class: "tick middle", x: x(value), y: bottom + 14 }, formatTick(value)),
  ];
  return [
    x.ticks.map(renderTick),
    createSvg("text", { class: "tick middle", x: (x.start + x.end) / 2, y: bottom + 29 }, title),
  ];
}

// Closely spaced ticks need more significant digits than `formatNumber` gives.
const formatAxisTick = (value) =>
  Math.abs(value) >= 1e6 ? value.toExponential(1) : String(Number(value.toPrecision(6)));

/** Return the grid lines from `left` to `right` and the tick labels for the scale `y`. */
export function renderYAxis(y, left, right, formatTick = formatAxisTick) {
  return y.ticks.map((value) => [
    createSvg("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) }),
    createSvg("text", { class: "tick end", x: left - 6, y: y(value) + 4 }, formatTick(value)),
  ]);
}

/** Return the scales `x` and `y` for the `values` of `metric`, and `renderChart(name, ...marks)`. */
export function createMetricChart(width, metric, values, { domain, title, minStep, formatTick }) {
  const [top, bottom] = [24, width < 480 ? 190 : 230];
  const [low, high] = computeExtent(values);
  const useLogScale = low > 0 && high / low > MAX_LINEAR_RATIO && metric.higher_is_better === false;
  const x = createLinearScale(domain, [48, width - 44], minStep);
  const y = useLogScale
    ? createLogScale([low, high], [bottom, top])
    : createLinearScale([low > 0 && low < high / 2 ? 0 : low, high], [bottom, top]);
  const caption = [metric.unit, formatDirection(metric), y.isLog && "log scale"].filter(Boolean).join(" · ");
  const renderChart = (name, ...marks) =>
    renderFigure(
      name,
      width,
      bottom + 34,
      createSvg("text", { class: "tick unit", x: 0, y: 10 }, caption),
      renderYAxis(y, x.start, x.end),
      renderXAxis(x, top, bottom, title, formatTick),
      marks,
    );
  return { x, y, renderChart };
}

/** Fit one row per name into `maxHeight` pixels. If the rows are too thin for text, only some are labelled. */
export function computeRowLayout(names, width, maxHeight, maxPitch) {
  const pitch = Math.max(1.5, Math.min(maxPitch, maxHeight / names.length));
  const labelInterval = pitch >= 12 ? 1 : Math.ceil(20 / pitch);
  const labels = abbreviateNames(names, width < 480 ? 11 : 20);
  const left = 14 + CHARACTER_WIDTH_PX * computeExtent([...labels.values()].map((label) => label.length))[1];
  const renderLabel = (index, y) =>
    index % labelInterval === 0 &&
    createSvg("text", { class: "name end", x: left - 8, y: y + pitch / 2 + 4 }, labels.get(names[index]));
  return {
    pitch,
    left,
    renderLabel,
    hasAllLabels: labelInterval === 1,
    gap: pitch > 8 ? pitch / 5 : 0,
    height: pitch * names.length,
  };
}
