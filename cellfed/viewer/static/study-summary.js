// The text cards of a study's page: its progress and winner, and the failures and warnings of its runs.

import { createHtml, renderNote, renderTruncatedList } from "./dom.js";
import { formatCount, formatMetricValue, formatNumber, formatPercent } from "./format.js";

const MAX_LISTED_PROBLEMS = 8;

function describeProgress(state, entries, otherCount) {
  const sum = (getCount) => entries.reduce((total, entry) => total + getCount(entry), 0);
  const counts = entries.length
    ? `${sum(({ runs }) => runs.length)} of ${formatCount(
        sum((entry) => entry.run_count),
        "run",
      )} finished`
    : `no row has started; ${formatCount(otherCount, "other run")} finished`;
  return state === "running" ? `Running: ${counts}.` : `Stopped: ${counts}. The same command resumes the study.`;
}

function renderWinner({ metric, entries, ranking }, references, confidence, isFinal) {
  const best = entries.find(({ index }) => index === ranking[0]);
  if (!best) return renderNote("No finished run has a metric.");
  const sign = metric.higher_is_better ? 1 : -1;
  const { versus, difference, difference_low: low, difference_high: high } = best.difference;
  const margins = Number.isFinite(low) ? [sign * low, sign * high].sort((a, b) => a - b) : null;
  const isTied = versus && difference === 0;
  const verb = isTied ? `ties with ${versus}` : isFinal && margins?.[0] > 0 ? "wins" : "leads";
  const result = `${metric.words} ${formatMetricValue(best.figures.mean, metric)}`;
  const unbeaten = references.filter(({ mean }) => mean !== null && sign * (mean - best.figures.mean) > 0);
  return [
    createHtml(
      "p",
      { class: "verdict" },
      createHtml("bdi", {}, best.name),
      ranking.length > 1 ? ` ${verb}${isFinal ? "" : " so far"}: ${result}` : `: ${result}`,
    ),
    versus &&
      !isTied &&
      createHtml(
        "p",
        { class: "reason" },
        `Its margin over ${versus} is ${formatMetricValue(sign * difference, metric)}`,
        margins
          ? `, with a ${formatPercent(confidence)} interval from ${margins.map(formatNumber).join(" to ")}.`
          : ". One paired seed gives no interval.",
        margins?.[0] <= 0 && " The interval includes zero, so the margin may be chance.",
      ),
    unbeaten.length > 0 && renderNote(`No method beats ${unbeaten.map(({ name }) => name).join(", ")}.`),
    entries.some((entry) => entry.is_bound) && renderNote("Pooled training is a bound, and is not ranked."),
  ];
}

/** Render the progress of `study`, and the winner of each of its groups. */
export function renderStudySummary({ state, groups, references, confidence, others }) {
  const entries = groups.flatMap((group) => group.entries);
  return [
    state !== "finished" && createHtml("p", { class: "reason" }, describeProgress(state, entries, others.length)),
    groups.map((group, index) => renderWinner(group, index ? [] : references, confidence, state === "finished")),
  ];
}

/** Return [row names, text] for each failed run, missing run and distinct warning of `study`. */
export function listStudyProblems({ groups }) {
  const entries = groups.flatMap((group) => group.entries);
  const missingText = "its directory is missing, so the charts omit it; the study's command runs it again.";
  const warnings = entries.flatMap(({ name, warnings }) => warnings.map((text) => ({ name, text })));
  return [
    ...entries.flatMap(({ name, errors }) => errors.map((error) => [name, `failed on ${error}`])),
    ...entries.flatMap(({ name, missing }) => missing.map((seed) => [name, `seed ${seed}: ${missingText}`])),
    ...[...Map.groupBy(warnings, ({ text }) => text)].map(([text, rows]) => [
      rows.length === entries.length ? "every row" : rows.map(({ name }) => name).join("; "),
      text,
    ]),
  ];
}

/** Render the `problems` from `listStudyProblems`. */
export function renderStudyProblems(problems) {
  const renderProblem = ([names, text]) => createHtml("li", {}, createHtml("b", {}, `${names}: `), text);
  return createHtml("ul", { class: "story" }, renderTruncatedList(problems, MAX_LISTED_PROBLEMS, renderProblem));
}
