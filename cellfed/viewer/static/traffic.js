// Bytes or airtime by delivery mode, compared with unicast-only delivery.

import { createHtml, renderLegend, renderNote } from "./dom.js";
import { formatBytes, formatPercent } from "./format.js";

/** Render the traffic totals for `key` ("bytes" or "airtime_s"), with values formatted by `formatValue`. */
export function renderTraffic({ traffic: totals, saving: savingText }, key, formatValue) {
  const amountByKind = new Map(totals.map((total) => [total.kind, total[key]]));
  const modes = ["broadcast", "multicast", "unicast", ...(amountByKind.get("repair") ? ["repair"] : [])];
  const sumAmounts = (kinds) => kinds.reduce((total, kind) => total + amountByKind.get(kind), 0);
  const isAirtime = key === "airtime_s";
  const bars = [
    ["Downlink", modes],
    [isAirtime ? "All unicast, at most" : "All unicast", ["all_unicast"]],
    ["Uplink", ["uplink"]],
  ];
  const maxTotal = Math.max(...bars.map(([, kinds]) => sumAmounts(kinds)));
  if (!maxTotal)
    return renderNote(isAirtime ? "This run has no radio, so nothing costs airtime." : "Nothing has been sent yet.");
  const renderSegment = (kind) =>
    createHtml("i", {
      class: kind,
      title: formatValue(amountByKind.get(kind)),
      style: { width: `${(100 * amountByKind.get(kind)) / maxTotal}%` },
    });
  const renderBar = ([label, kinds]) => [
    createHtml("span", {}, label),
    createHtml("span", {}, kinds.map(renderSegment)),
    createHtml("span", { class: "amount" }, formatValue(sumAmounts(kinds))),
  ];
  const savedFraction = 1 - sumAmounts(modes) / amountByKind.get("all_unicast");
  return [
    renderLegend(modes.map((mode) => [mode, `${mode} ${formatValue(amountByKind.get(mode))}`])),
    createHtml("div", { class: "bars" }, bars.map(renderBar)),
    isAirtime
      ? savedFraction >= 0.005 &&
        renderNote(
          `Sending once saved at most ${formatPercent(savedFraction)}: the bound charges each copy at its group's worst rate.`,
        )
      : renderNote(
          `${savingText} The link to the management node carried ${formatBytes(amountByKind.get("backhaul"))}.`,
        ),
  ];
}
