// All nodes by group, and one node.

import { h } from "./dom.js";
import { cores, counted, sentence, size, words } from "./format.js";
import { badge, card, empty, facts, notice } from "./parts.js";
import { isAdmin, state } from "./store.js";
import { conditionOf, legend, smallTile, tenantsOf, tile } from "./tiles.js";
import {
  filterBox,
  heading,
  matches,
  missing,
  planLink,
  replicaTable,
  why,
  whyPath,
} from "./widgets.js";

const MAX_TILES = 24;
const MAX_SHOWN = 1000;

function groupCard(name, members, isDense) {
  const group = state.status.groups.find((candidate) => candidate.name === name);
  const bounds = group?.max != null && `${group.min} to ${group.max} allowed`;
  const summary = [counted(members.length, "node"), group?.provider, bounds].filter(Boolean);
  const notes = group?.notes.map((note) => notice("plain", sentence(note)));
  const tiles = h(
    "div.tiles",
    { class: isDense && "small" },
    members.map(isDense ? smallTile : tile),
  );
  return card(name, h("span.muted", summary.join(" · ")), h("div.padded.stack", tiles, notes));
}

function all({ query }) {
  const isChosen = (node) =>
    (!query.has("group") || node.group === query.get("group")) &&
    (!query.has("troubled") || conditionOf(node) !== "good") &&
    matches(
      node.name,
      node.state,
      node.group,
      node.labels,
      tenantsOf(node).map((replica) => replica.service),
    );
  const chosen = state.status.nodes.filter(isChosen);
  const isDense = chosen.length > MAX_TILES;
  const groups = Map.groupBy(chosen.slice(0, MAX_SHOWN), (node) => node.group);
  return [
    heading(
      "Nodes",
      query.size > 0 && h("a", { href: "#/nodes" }, "Show all"),
      filterBox("Filter by name, state, label or service"),
      isAdmin() && planLink("Rebalance…", { mode: "rebalance" }),
    ),
    isDense && legend(state.status.services),
    chosen.length === 0 && empty("No node matches."),
    chosen.length > MAX_SHOWN &&
      notice("plain", `The first ${MAX_SHOWN} are shown. The filter finds the others.`),
    [...groups].map(([name, members]) => groupCard(name, members, isDense)),
  ];
}

function one({ name }) {
  const node = state.status.nodes.find((candidate) => candidate.name === name);
  if (!node) return missing(`node ${name}`);
  const { reserved, capacity } = node;
  const action = (label, mode) => isAdmin() && planLink(label, { mode, node: name });
  const details = facts({
    Group: node.group,
    Roles: node.roles.join(", "),
    Address: h("code", node.address),
    Labels: node.labels.join(", "),
    "CPU reserved": `${cores(reserved.millicpu)} of ${cores(capacity.millicpu)} cores`,
    "Memory reserved": `${size(reserved.memory)} of ${size(capacity.memory)}`,
    Agent: node.agent_version,
    Instance: node.instance,
    Upkeep: node.upkeep_reason && `${words(node.upkeep_state)} (${words(node.upkeep_reason)})`,
    "Next step": node.next_step,
    "Last failure": node.last_failure,
    Protected: node.protected ? "yes" : null,
    Reboot: node.reboot_required ? "required" : null,
  });
  return [
    heading(
      name,
      badge(node.state),
      node.state === "ready" ? action("Cordon…", "cordon") : action("Uncordon…", "uncordon"),
      action("Drain…", "drain"),
    ),
    node.problem && notice("bad", sentence(node.problem)),
    h("section.card", details),
    card("Replicas", null, replicaTable(tenantsOf(node))),
    why(name, "node"),
  ];
}

export const nodes = { view: all };
export const node = { view: one, needs: ({ name }) => ({ live: [whyPath(name)] }) };
