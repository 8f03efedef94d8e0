// Display formats for numbers and names.

/** Format `value` with three significant digits, or as an integer from 1,000. A non-finite value is a dash. */
export function formatNumber(value) {
  if (!Number.isFinite(value)) return "–";
  return Math.abs(value) >= 1000 ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(3)));
}

/** Format `bytes` in B, kB, MB or GB. */
export function formatBytes(bytes) {
  const [unit, scale] = [
    ["GB", 1e9],
    ["MB", 1e6],
    ["kB", 1e3],
  ].find(([, minBytes]) => bytes >= minBytes) ?? ["B", 1];
  return `${(bytes / scale).toFixed(scale > 1 ? 1 : 0)} ${unit}`;
}

/** Format `value`, a duration in seconds, in ms or s. */
export const formatSeconds = (value) =>
  value > 0 && value < 0.1 ? `${formatNumber(value * 1e3)} ms` : `${formatNumber(value)} s`;

/** Format `fraction` as a percentage. */
export const formatPercent = (fraction) => `${(fraction * 100).toFixed(fraction < 0.1 ? 1 : 0)}%`;

/** Format `count` with the singular or plural of `noun`. */
export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const truncateMiddle = (text, maxLength) =>
  text.length > maxLength ? `${text.slice(0, (maxLength - 1) >> 1)}…${text.slice(-(maxLength >> 1))}` : text;

const findLabelCollisions = (labels) =>
  [...Map.groupBy(labels.keys(), (name) => labels.get(name)).values()].filter(
    (collidingNames) => collidingNames.length > 1,
  );

/** Return a Map from each of `names` to a unique label of at most about `maxLength` characters. */
export function abbreviateNames(names, maxLength) {
  const labels = new Map(names.map((name) => [name, truncateMiddle(name, maxLength)]));
  // If truncated names collide, replace their common tokens with an ellipsis and keep the tokens that differ.
  const tokenizedNames = findLabelCollisions(labels)
    .flat()
    .map((name) => name.match(/\p{L}+|\p{N}+|[^]/gu));
  const isShared = tokenizedNames[0]?.map((token, index) =>
    tokenizedNames.every((otherTokens) => otherTokens[index] === token),
  );
  for (const tokens of tokenizedNames) {
    const distinctText = tokens.map((token, index) => (isShared[index] ? "…" : token)).join("");
    labels.set(tokens.join(""), truncateMiddle(distinctText.replace(/…+/g, "…"), maxLength));
  }
  for (const collidingNames of findLabelCollisions(labels))
    collidingNames.forEach((name, index) => labels.set(name, `${truncateMiddle(name, maxLength - 3)} #${index + 1}`));
  return labels;
}

/** Return "higher is better" or "lower is better" for a metric, or "" if its direction is unknown. */
export const formatDirection = ({ higher_is_better: isHigherBetter }) =>
  isHigherBetter === null ? "" : `${isHigherBetter ? "higher" : "lower"} is better`;

const hasShortUnit = ({ unit }) => unit !== "" && unit.length <= 3;

/** Format `value` with the unit of `metric` if that has at most 3 characters. Longer units go in the caption. */
export const formatMetricValue = (value, metric) =>
  formatNumber(value) + (Number.isFinite(value) && hasShortUnit(metric) ? ` ${metric.unit}` : "");

/** Return the caption of `metric`: its unit, unless `formatMetricValue` appends it, and its direction. */
export const formatMetricCaption = (metric) =>
  [!hasShortUnit(metric) && metric.unit, formatDirection(metric)].filter(Boolean).join(" · ");

/** Return `text` with its first character in upper case. */
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Return one line with a run's progress, member count, method, selection policy and privacy state. */
export function formatRunSummary({
  round,
  planned_rounds: plannedRounds,
  subnodes,
  method,
  policy,
  privacy,
  masked,
  attack,
}) {
  const progress = `round ${round}${plannedRounds >= round ? ` of ${plannedRounds}` : ""}`;
  const memberCount = subnodes.filter((subnode) => subnode.is_member).length;
  const absentText = subnodes.length > memberCount ? ` and ${subnodes.length - memberCount} away` : "";
  const privacyText =
    privacy && `epsilon ${formatNumber(privacy.epsilon)} of ${privacy.budget} at delta ${privacy.delta}`;
  const selection = policy && `selection: ${policy}`;
  return [
    progress,
    formatCount(memberCount, "subnode") + absentText,
    method,
    selection,
    masked && "secure aggregation",
    privacyText,
    attack && `${formatCount(subnodes.filter((subnode) => subnode.is_attacker).length, "attacker")} (${attack})`,
  ]
    .filter(Boolean)
    .join(" · ");
}
