// A node at three sizes, so that a fleet of any size fits on a screen.

import { url } from "./api.js";
import { h } from "./dom.js";
import { cores, counted, number, percent, share, size, words } from "./format.js";
import { badge, bar, toneOf } from "./parts.js";
import { state } from "./store.js";
import { dot, hue } from "./widgets.js";

const MAX_PILLS = 12;
const MAX_DOTS = 26;

export const tenantsOf = (node) => state.tenants.get(node.name) ?? [];

const failedOn = (node) => tenantsOf(node).filter((replica) => replica.state === "failed").length;

/** `good`, or the tone of what is wrong with it. */
export function conditionOf(node) {
  if (node.state === "lost" || failedOn(node) > 0) return "bad";
  return node.problem ? "warn" : toneOf(node.state);
}

function troubleOf(node) {
  const failed = failedOn(node);
  return node.problem ?? (failed > 0 ? counted(failed, "failed replica") : node.next_step);
}

const phaseOf = (replica) =>
  ["serving", "failed"].includes(replica.state) ? replica.state : "passing";

/** Those that are not serving are never the ones left out. */
function some(replicas, most, view) {
  const isServing = (replica) => Number(replica.state === "serving");
  const shown =
    replicas.length > most ? replicas.toSorted((a, b) => isServing(a) - isServing(b)) : replicas;
  const more = replicas.length - most;
  return [shown.slice(0, most).map(view), more > 0 && h("span.more", `+${number(more)}`)];
}

const marks = (replica) => ({
  key: replica.id,
  class: `${hue(replica.service)} ${phaseOf(replica)}`,
  title: `${replica.service}/${replica.slot}: ${replica.state}`,
});

const pill = (replica) => h("span.pill", marks(replica), `${replica.service}/${replica.slot}`);

export const dots = (replicas, most = MAX_DOTS) =>
  h(
    "div.dots",
    some(replicas, most, (replica) => h("i.dot", marks(replica))),
  );

export function meters({ reserved, capacity }) {
  const meter = (name, key, shown) =>
    h(
      "div.meter",
      { title: `${shown(reserved[key])} of ${shown(capacity[key])} reserved` },
      h("span", name),
      bar(share(reserved[key], capacity[key])),
      h("span", percent(share(reserved[key], capacity[key]))),
    );
  return h("div.meters", meter("CPU", "millicpu", cores), meter("Memory", "memory", size));
}

const linkTo = (node) => ({
  key: node.id,
  href: url`#/nodes/${node.name}`,
  class: conditionOf(node),
});

function proxyLine(node) {
  const proxy = state.status.proxies.find(({ name }) => name === node.name);
  if (!proxy) return null;
  const version = proxy.haproxy_version?.split("-")[0] ?? "";
  return h("span.pill.proxy", `HAProxy ${version} · ${counted(proxy.reloads, "reload")}`);
}

export function tile(node) {
  const [replicas, trouble] = [tenantsOf(node), troubleOf(node)];
  return h(
    "a.tile",
    linkTo(node),
    h("div.title", h("strong", node.name), badge(node.state)),
    h(
      "div.muted.line",
      [node.group, ...(node.labels.length ? node.labels : [node.address])].join(" · "),
    ),
    trouble && h("div.trouble", trouble),
    h("div.pills", proxyLine(node), some(replicas, MAX_PILLS, pill)),
    node.roles.includes("worker") && meters(node),
  );
}

export function smallTile(node) {
  const isWell = node.state === "ready";
  return h(
    "a.tile.small",
    { ...linkTo(node), title: troubleOf(node) },
    h(
      "div.title",
      h("strong", node.name),
      isWell ? h("span.muted", percent(node.utilisation)) : badge(node.state),
    ),
    node.roles.includes("worker") ? dots(tenantsOf(node)) : h("div.muted.pills", "Proxy"),
    bar(node.utilisation),
  );
}

/** Left out of the tab order: its group's heading leads to the same nodes. */
export function cell(node) {
  const replicas = counted(tenantsOf(node).length, "replica");
  const label = `${node.name}: ${words(node.state)}, ${replicas}, ${percent(node.utilisation)} reserved`;
  const style = `--level: ${percent(Math.min(node.utilisation, 1))}`;
  return h("a.cell", { ...linkTo(node), style, title: label, "aria-label": label, tabindex: -1 });
}

export function legend(services) {
  const entry = ({ name }) => h("span.named", dot(name), name);
  return h("div.legend", services.slice(0, 20).map(entry));
}
