// A round's timeline with one bar per subnode, and a bar chart of all round durations.

import {
  computeExtent,
  computeRowLayout,
  createLinearScale,
  renderFigure,
  renderTooltip,
  renderXAxis,
  renderYAxis,
  wrapInLink,
} from "./chart.js";
import { createHtml, createSvg, renderLegend, renderNote, renderTruncatedList } from "./dom.js";
import { capitalize, formatCount, formatPercent, formatSeconds } from "./format.js";

const PHASES = ["downlink", "training", "uplink"];
const TOP_MARGIN_PX = 6;
const MAX_LISTED_NAMES = 24;
const CHARACTER_WIDTH_PX = 6.2;
const OUTCOME_LABELS = {
  aggregated: "aggregated",
  lost: "lost",
  rejected: "rejected",
  arrived: "unused",
  abandoned: "abandoned",
  in_flight: "in flight",
};
const FAILED_OUTCOMES = ["lost", "rejected", "abandoned"];

function renderHeadline(round) {
  const { bars, length_s: duration, straggler, is_buffered: isBuffered, outcome_counts: counts } = round;
  const [firstStart, lastEnd] = computeExtent(bars.flatMap((bar) => [bar.start_s, bar.end_s]));
  const meanBusyDuration = bars.reduce((sum, bar) => sum + bar.end_s - bar.start_s, 0) / bars.length;
  const countTexts = Object.keys(OUTCOME_LABELS)
    .filter((outcome) => counts[outcome])
    .map((outcome) => `${counts[outcome]} ${formatOutcome(outcome, round)}`);
  const isSignificant = (seconds) => !isBuffered && seconds > duration / 100;
  return createHtml(
    "p",
    { class: "headline" },
    isBuffered
      ? `This buffered round ${round.is_complete ? "took" : "has run for"} ${formatSeconds(duration)}. `
      : `${formatCount(round.trained, "subnode")} trained in ${formatSeconds(duration)}. `,
    straggler !== null && ["The straggler is ", createHtml("bdi", { class: "straggler" }, straggler), ". "],
    (isBuffered || counts.aggregated !== round.trained) && `Uploads: ${countTexts.join(", ")}. `,
    round.loss_reason && `The round was lost: ${round.loss_reason}. `,
    !isBuffered &&
      lastEnd > firstStart &&
      round.trained === bars.length &&
      `Waiting took ${formatPercent(Math.max(0, 1 - meanBusyDuration / (lastEnd - firstStart)))} of their time. `,
    isSignificant(firstStart) && `Tests and signalling took the first ${formatSeconds(firstStart)}. `,
    isSignificant(duration - lastEnd) && `Completing the sum took the last ${formatSeconds(duration - lastEnd)}.`,
  );
}

const formatOutcome = (outcome, round) =>
  outcome === "arrived" && !round.is_complete ? "arrived" : OUTCOME_LABELS[outcome];

// Return the labels for what is unusual about `bar`, the most important first.
const listRemarks = (bar, round) =>
  [
    bar.outcome !== "aggregated" && formatOutcome(bar.outcome, round),
    bar.subnode === round.straggler && "straggler",
    bar.staleness > 0 && bar.outcome === "aggregated" && `${bar.staleness} stale`,
    bar.is_attacker && "attacker",
  ].filter(Boolean);

const listLinkDetails = (bar) =>
  [
    bar.cell !== null && `cell ${bar.cell}`,
    bar.resource_block !== null && `block ${bar.resource_block}`,
    bar.mcs !== null && `MCS ${bar.mcs}`,
    bar.retransmissions > 0 && `sent ${bar.retransmissions + 1} times`,
    bar.harq_retransmissions > 0 && `${bar.harq_retransmissions} HARQ`,
  ].filter(Boolean);

function renderFinalization({ finalization_s: duration, fine_tuning_s: fineTuningDurations }) {
  const fineTunedCount = Object.keys(fineTuningDurations).length;
  const steps = fineTunedCount
    ? `delivery and the fine-tuning of ${formatCount(fineTunedCount, "subnode")}`
    : "delivery";
  return (
    duration > 1e-6 &&
    renderNote(
      `After this last round, the final ${steps} took ${formatSeconds(duration)}, which the run's emulated time includes.`,
    )
  );
}

function renderSubnodeList(title, subnodes, buildUrl) {
  const renderName = (id) => [createHtml(buildUrl ? "a" : "bdi", { href: buildUrl?.(id) }, id), " "];
  return createHtml(
    "p",
    { class: "note names" },
    `${title}: `,
    renderTruncatedList(subnodes, MAX_LISTED_NAMES, renderName),
  );
}

function renderBars(width, round, buildUrl) {
  const isCrowded = round.bars.length > 32;
  const isSorted = isCrowded || round.is_buffered;
  const bars = isSorted
    ? round.bars.toSorted((a, b) => (a.end_s - b.end_s) * (round.is_buffered ? 1 : -1))
    : round.bars;
  const rows = computeRowLayout(
    bars.map((bar) => bar.subnode),
    width,
    400,
    34,
  );
  const formatAnnotation = (bar) =>
    (width < 600 ? listRemarks(bar, round).slice(0, 1) : [...listRemarks(bar, round), ...listLinkDetails(bar)]).join(
      ", ",
    );
  const annotationWidth = 16 + CHARACTER_WIDTH_PX * Math.max(...bars.map((bar) => formatAnnotation(bar).length));
  // An upload in flight may end much later, so the axis extends only a little past the round.
  const [firstStart, lastEnd] = computeExtent([0, round.length_s, ...bars.flatMap((bar) => [bar.start_s, bar.end_s])]);
  const axisEnd = round.is_buffered ? Math.min(lastEnd, 1.5 * round.length_s - firstStart / 2) : lastEnd;
  const x = createLinearScale([firstStart, axisEnd], [rows.left, width - annotationWidth]);
  const top = TOP_MARGIN_PX + (round.is_buffered ? 14 : 0);
  const bottom = top + rows.height;

  function renderBar(bar, index) {
    const y = top + index * rows.pitch;
    const renderSpan = (kind, from, to) =>
      createSvg("rect", {
        class: kind,
        x: x(Math.min(from, axisEnd)),
        width: x(Math.min(to, axisEnd)) - x(Math.min(from, axisEnd)),
        y: y + rows.gap / 2,
        height: rows.pitch - rows.gap,
      });
    let phaseStart = bar.start_s;
    const [isStraggler, hasFailed] = [bar.subnode === round.straggler, FAILED_OUTCOMES.includes(bar.outcome)];
    const tooltipLines = [
      bar.subnode,
      bar.type,
      [...listRemarks(bar, round), ...listLinkDetails(bar)].join(", "),
      bar.reason,
      bar.staleness > 0 && `instructed in round ${bar.instruction_round}`,
      ...PHASES.map((phase) => `${phase} ${formatSeconds(bar[`${phase}_s`])}`),
    ];
    const textClass = isStraggler ? "straggler" : hasFailed || bar.is_attacker ? "failure" : "tick";
    return wrapInLink(
      buildUrl?.(bar.subnode),
      renderTooltip(tooltipLines.filter(Boolean).join("\n")),
      rows.renderLabel(index, y),
      !round.is_buffered && renderSpan("waiting", 0, axisEnd),
      createSvg(
        "g",
        { class: `outcome-${bar.outcome}` },
        PHASES.map((phase) =>
          renderSpan(hasFailed && phase === "uplink" ? "lost" : phase, phaseStart, (phaseStart += bar[`${phase}_s`])),
        ),
      ),
      (rows.hasAllLabels || isStraggler) &&
        createSvg("text", { class: textClass, x: x.end + 8, y: y + rows.pitch / 2 + 4 }, formatAnnotation(bar)),
    );
  }

  const starts = [...round.previous_starts_s, [round.round, 0]];
  function renderRoundSpan([roundNumber, start], index) {
    const [left, right] = [x(Math.max(start, firstStart)), x(starts[index + 1]?.[1] ?? round.length_s)];
    const isCurrent = roundNumber === round.round;
    const label = isCurrent ? `round ${roundNumber}` : right - left > 20 && String(roundNumber);
    return [
      isCurrent && createSvg("rect", { class: "waiting", x: left, width: right - left, y: top, height: rows.height }),
      createSvg("line", { class: "marker", x1: right, x2: right, y1: top, y2: bottom }),
      label &&
        (isCurrent || x(0) - right > 24 || x(round.length_s) - x(0) > 50) &&
        createSvg(
          "text",
          { class: `middle ${isCurrent ? "final" : "tick"}`, x: (left + right) / 2, y: top - 5 },
          label,
        ),
    ];
  }

  const formatTick = (seconds) => (seconds < 0 ? `−${formatSeconds(-seconds)}` : formatSeconds(seconds));
  const legendEntries = [
    ...PHASES.map((phase) => [phase, phase]),
    ["waiting", round.is_buffered ? "this round" : "waiting"],
    bars.some((bar) => FAILED_OUTCOMES.includes(bar.outcome)) && ["lost", "failed upload"],
    round.is_buffered && ["training outcome-in_flight", "still in flight at its end"],
  ];
  return [
    renderHeadline(round),
    renderLegend(legendEntries.filter(Boolean)),
    renderFigure(
      "Timeline",
      width,
      bottom + 34,
      round.is_buffered && starts.map(renderRoundSpan),
      renderXAxis(x, top, bottom, "emulated time since the round began", formatTick),
      bars.map(renderBar),
    ),
    bars.length < round.trained && renderNote(`${bars.length} of ${formatCount(round.trained, "subnode")} are drawn.`),
    isCrowded && !round.is_buffered && renderNote("The slowest first."),
  ];
}

/** Render the phases of each subnode in `round`, `width` pixels wide. `buildUrl(subnode)` is optional. */
export function renderTimeline(width, round, buildUrl) {
  const emptyText = round.idle_reason
    ? `This round was idle: ${round.idle_reason}.`
    : "No subnode has finished training in this round.";
  const subnodeLists = [
    ["Selected, without a response", round.unreported],
    ["Not selected", round.unselected],
    ...Object.entries(round.unavailable).map(([state, subnodes]) => [capitalize(state), subnodes]),
    ["Catching up outside the round (S1106)", round.catching_up],
  ];
  return [
    round.bars.length ? renderBars(width, round, buildUrl) : renderNote(emptyText),
    subnodeLists.map(([title, subnodes]) => subnodes.length > 0 && renderSubnodeList(title, subnodes, buildUrl)),
    renderFinalization(round),
  ];
}

/** Render `durations` (seconds, from round 1) and highlight `round`. `buildUrl(roundNumber)` is optional. */
export function renderRoundDurations(width, durations, round, buildUrl) {
  const x = createLinearScale([0.5, durations.length + 0.5], [60, width - 10], 1);
  const y = createLinearScale([0, computeExtent(durations)[1]], [76, 8]);
  const pitch = x(1) - x(0);
  const renderColumn = (duration, index) => {
    const box = { x: x(index + 1) - pitch * 0.42, width: pitch * 0.84, y: y(duration), height: y(0) - y(duration) };
    const kind = index + 1 === round ? "global" : "unchosen";
    return wrapInLink(
      buildUrl?.(index + 1),
      renderTooltip(`round ${index + 1}: ${formatSeconds(duration)}`),
      createSvg("rect", { class: kind, ...box }),
    );
  };
  return renderFigure(
    "Length of each round",
    width,
    110,
    renderYAxis(y, x.start, x.end, formatSeconds),
    renderXAxis(x, 76, 76, "round"),
    durations.map(renderColumn),
  );
}
