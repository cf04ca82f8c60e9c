// The fleet at a glance.

import { url } from "./api.js";
import { h } from "./dom.js";
import { eventList } from "./events.js";
import { cores, counted, number, percent, share, size, sum } from "./format.js";
import { operationCard } from "./operations.js";
import { badge, bar, card, empty } from "./parts.js";
import { proxyState } from "./proxies.js";
import { isShort, noServices, serving, servingCount } from "./services.js";
import { state } from "./store.js";
import { cell, conditionOf, smallTile, tile } from "./tiles.js";
import { heading, planLink, serviceLink } from "./widgets.js";

const MAX_TILES = 12;
const MAX_SMALL_TILES = 48;
const MAX_TROUBLED = 6;
const MAX_LINES = 8;
const MAX_OPERATIONS = 4;

const seeAll = (section) =>
  h("a", { href: `#/${section}`, "aria-label": `All ${section}` }, "See all");

const figure = (name, value, of, level, tone) =>
  h(
    "div.card.figure",
    h("span.muted", name),
    h("div", h("strong", value), h("span.muted", of)),
    bar(level, tone),
  );

function tally(name, count, wanted) {
  const tone = count < wanted ? "warn" : "good";
  return figure(name, number(count), `of ${number(wanted)}`, share(count, wanted), tone);
}

function figures({ nodes, services, proxies }) {
  const workers = nodes.filter((node) => node.roles.includes("worker") && node.state !== "lost");
  const reserved = (name, key, shown) => {
    const whole = sum(workers, (node) => node.capacity[key]);
    const level = share(
      sum(workers, (node) => node.reserved[key]),
      whole,
    );
    return figure(name, percent(level), `of ${shown(whole)}`, level);
  };
  const upToWanted = (service) => Math.min(servingCount(service), service.wanted);
  return h(
    "div.figures",
    tally("Nodes ready", nodes.filter((node) => node.state === "ready").length, nodes.length),
    tally(
      "Replicas serving",
      sum(services, upToWanted),
      sum(services, (service) => service.wanted),
    ),
    tally("Proxies in sync", proxies.filter((proxy) => proxy.in_sync).length, proxies.length),
    reserved("CPU reserved", "millicpu", (all) => `${cores(all)} cores`),
    reserved("Memory reserved", "memory", size),
  );
}

function heatMap(nodes) {
  const group = ([name, members]) =>
    h(
      "div",
      { key: name },
      h(
        "h3",
        h("a", { href: url`#/nodes?group=${name}` }, name),
        h("span.muted", counted(members.length, "node")),
      ),
      h("div.cells", members.map(cell)),
    );
  const isBad = (node) => Number(conditionOf(node) === "bad");
  const troubled = nodes.filter((node) => conditionOf(node) !== "good");
  troubled.sort((a, b) => isBad(b) - isBad(a));
  return h(
    "div.padded.stack",
    [...Map.groupBy(nodes, (node) => node.group)].map(group),
    h("p.muted", "Each square is a node, filled as far as it is reserved."),
    troubled.length > 0 &&
      h(
        "div",
        h(
          "h3",
          h("a", { href: "#/nodes?troubled" }, "Need a look"),
          h("span.muted", counted(troubled.length, "node")),
        ),
        h("div.tiles", troubled.slice(0, MAX_TROUBLED).map(tile)),
      ),
  );
}

function fleetMap(nodes) {
  if (nodes.length === 0) return empty("No node has joined yet.");
  if (nodes.length <= MAX_TILES) return h("div.tiles.padded", nodes.map(tile));
  if (nodes.length <= MAX_SMALL_TILES) return h("div.tiles.small.padded", nodes.map(smallTile));
  return heatMap(nodes);
}

function lines(items, isUrgent, line) {
  const ordered = items.toSorted((a, b) => isUrgent(b) - isUrgent(a));
  const more = items.length - MAX_LINES;
  return h(
    "ul.lines",
    ordered.slice(0, MAX_LINES).map((item) => h("li", { key: item.name }, line(item))),
    more > 0 && h("li.muted", `and ${number(more)} more`),
  );
}

const serviceLine = (service) => [serviceLink(service.name), serving(service)];

const proxyLine = (proxy) => [
  h("a.named", { href: url`#/proxies/${proxy.name}` }, proxy.name),
  h("span.muted", counted(proxy.reloads, "reload")),
  badge(proxyState(proxy)),
];

function condition({ converged, operations, hold }) {
  if (hold) return badge("on hold", "bad");
  if (converged) return badge("converged");
  return operations.length > 0 ? badge("changing") : badge("not converged", "warn");
}

function view() {
  const { status } = state;
  const { nodes, services, proxies, operations } = status;
  const isBehind = (proxy) => !proxy.in_sync;
  return [
    heading(
      "Overview",
      [condition(status), status.frozen && badge("frozen", "warn")],
      state.me.role !== "read" && planLink("Plan a change", {}, "primary"),
    ),
    figures(status),
    h("div.stack", operations.slice(0, MAX_OPERATIONS).map(operationCard)),
    h(
      "div.columns",
      h(
        "div.stack",
        card("Nodes", seeAll("nodes"), fleetMap(nodes)),
        card("Events", seeAll("events"), eventList(state.events.slice(-MAX_LINES))),
      ),
      h(
        "div.stack",
        card(
          "Services",
          seeAll("services"),
          services.length ? lines(services, isShort, serviceLine) : noServices(),
        ),
        card(
          "Proxies",
          seeAll("proxies"),
          proxies.length ? lines(proxies, isBehind, proxyLine) : empty("No proxies."),
        ),
      ),
    ),
  ];
}

export const overview = { view };
