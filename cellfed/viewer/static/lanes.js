// Assigns nodes to lanes. Above MAX_LANE_COUNT subnodes, lanes are merged by group, or else by ID range.

import { abbreviateNames, formatCount } from "./format.js";

export const MANAGEMENT_NODE = "ai-mgmt-node";

const MAX_LANE_COUNT = 20;
const MERGED_LANE_COUNT = 6;
const MAX_LABEL_LENGTH = 15;

/** Return whether the ID `node` is neither the management node nor a central node. */
export const isSubnode = (node) => node !== MANAGEMENT_NODE && !/^central-node(-\d+)?$/.test(node);

/** Shorten "central-node-N" in `node` to "cell N", to fit a narrow lane. */
export const formatCentralNodeName = (node) => node.replace("central-node-", "cell ");

function splitIntoChunks(items, chunkCount) {
  const chunkSize = Math.ceil(items.length / chunkCount);
  return Array.from({ length: Math.ceil(items.length / chunkSize) }, (_, index) =>
    items.slice(index * chunkSize, (index + 1) * chunkSize),
  );
}

// A merged lane is never named after one member, which would make it look like that subnode's lane.
// A group has a lane even if all its subnodes have since moved to other groups.
function buildMergedLanes(subnodes, allGroups) {
  const getIds = (members) => members.map(({ id }) => id);
  const membersByGroup = new Map([
    ...allGroups.map((group) => [group, []]),
    ...Map.groupBy(subnodes, ({ group }) => group),
  ]);
  const groups = [...membersByGroup].sort(([a], [b]) => (a ?? Infinity) - (b ?? Infinity));
  const groupCount = groups.filter(([group]) => group !== null).length;
  if (groupCount > 1 && groupCount <= MAX_LANE_COUNT)
    return groups.map(([group, members]) => ({
      group,
      name: `group ${group ?? "?"}`,
      subtitle: formatCount(members.length, "subnode"),
      members: getIds(members),
    }));
  const ranges = splitIntoChunks(getIds(subnodes), MERGED_LANE_COUNT);
  const labels = abbreviateNames(
    ranges.flatMap((members) => [members[0], members.at(-1)]),
    MAX_LABEL_LENGTH >> 1,
  );
  return ranges.map((members) => ({
    name: `${members.length} subnodes`,
    subtitle: `${labels.get(members[0])}–${labels.get(members.at(-1))}`,
    members,
  }));
}

/** Return the lanes of the subnodes in `overview`. If `filteredNodes` lists only subnodes, only those get lanes. */
export function buildSubnodeLanes({ subnodes, groups }, filteredNodes) {
  const filteredSubnodes = subnodes.filter(({ id }) => filteredNodes.includes(id));
  const visibleSubnodes = filteredSubnodes.length && filteredNodes.every(isSubnode) ? filteredSubnodes : subnodes;
  const labels = abbreviateNames(
    subnodes.map(({ id }) => id),
    MAX_LABEL_LENGTH,
  );
  const lanes =
    visibleSubnodes.length > MAX_LANE_COUNT
      ? buildMergedLanes(visibleSubnodes, groups)
      : visibleSubnodes.map(({ id, is_attacker: isAttacker }) => ({ members: [id], isAttacker }));
  return lanes.map((lane) =>
    lane.members.length > 1 || "group" in lane
      ? lane
      : { ...lane, name: labels.get(lane.members[0]), subtitle: lane.isAttacker ? "attacker" : "" },
  );
}
