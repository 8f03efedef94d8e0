// The output of `cellfed explain`, with one card per topic.

import { createHtml, renderCard, renderTruncatedList } from "./dom.js";
import { abbreviateNames, formatPercent } from "./format.js";

const MAX_LISTED_WEIGHTS = 17;

function renderWeightBars(subnode, weights) {
  const labels = abbreviateNames(
    weights.map(([name]) => name),
    18,
  );
  const renderBar = ([name, weight]) => [
    createHtml("bdi", { title: name }, labels.get(name)),
    createHtml(
      "span",
      {},
      createHtml("i", {
        class: name === subnode ? "individualized" : "global",
        style: { width: `${(100 * weight) / weights[0][1]}%` },
      }),
    ),
    createHtml("span", { class: "amount" }, formatPercent(weight)),
  ];
  return createHtml("div", { class: "bars" }, renderTruncatedList(weights, MAX_LISTED_WEIGHTS, renderBar));
}

/** Render the `answers` for `subnode`. The optional `buildLineUrl(offset)` links each to its trace line. */
export function renderExplanation(subnode, answers, buildLineUrl) {
  const renderAnswerCard = ({ topic, verdict, reasons, shares: weights, evidence }) =>
    renderCard(
      topic,
      createHtml("p", { class: "verdict" }, verdict),
      reasons.map((reason) => createHtml("p", { class: "reason" }, reason)),
      weights.length > 0 && renderWeightBars(subnode, weights),
      buildLineUrl && evidence !== null && createHtml("a", { href: buildLineUrl(evidence) }, "Show in the ladder"),
    );
  return createHtml("div", { class: "answers" }, answers.map(renderAnswerCard));
}
