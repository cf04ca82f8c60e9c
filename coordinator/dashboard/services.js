// All services, and one service.

import { url } from "./api.js";
import { h } from "./dom.js";
import { listed, number, sentence, share, span } from "./format.js";
import { badge, bar, card, empty, facts, notice, table } from "./parts.js";
import { mayChange, state } from "./store.js";
import { dots } from "./tiles.js";
import {
  filterBox,
  heading,
  matches,
  missing,
  nodeLink,
  planLink,
  replicaTable,
  serviceLink,
} from "./widgets.js";

/** In slots: during a handover one has two replicas. */
export function servingCount({ replicas }) {
  const serve = replicas.filter((replica) => replica.state === "serving");
  return new Set(serve.map((replica) => replica.slot)).size;
}

export const isShort = (service) => servingCount(service) < service.wanted;

export const noServices = () =>
  empty("No services yet. Deploy one with ", h("code", "tidewall apply fleet.toml"));

export function serving(service) {
  const count = servingCount(service) + service.externals.filter(({ problem }) => !problem).length;
  const wanted = service.wanted + service.externals.length;
  const tone = count >= wanted ? "good" : count === 0 ? "bad" : "warn";
  return h(
    "span.turnout",
    { class: tone },
    bar(share(count, wanted), tone),
    h("span", `${number(count)}/${number(wanted)}`),
  );
}

const replicasOf = (service) =>
  service.replicas.map((replica) => ({ ...replica, service: service.name }));

function all() {
  const chosen = state.status.services.filter((s) => matches(s.name, s.project, s.routes));
  const cells = (service) => [
    serviceLink(service.name),
    serving(service),
    dots(replicasOf(service), 16),
    service.project,
    service.revision,
    h("div.remark", listed(service.routes, 2)),
  ];
  const headings = ["Service", "Serving", "Replicas", "Project", "Revision", "Routes"];
  const none = state.status.services.length === 0 ? noServices() : empty("No service matches.");
  return [
    heading("Services", null, filterBox("Filter by name, project or route")),
    h("section.card", chosen.length > 0 ? table(headings, chosen, cells, (s) => s.name) : none),
  ];
}

function externals(servers) {
  const cells = ({ address, weight, problem }) => [
    h("code", address),
    badge(problem ? "down" : "serving"),
    weight,
    problem,
  ];
  return card(
    "External servers",
    null,
    table(["Address", "State", "Weight", "Trouble"], servers, cells),
  );
}

const age = (at) => h("time", { datetime: at, title: at }, `${span(at)} ago`);

const remark = (text) => text && h("div.remark", text);

function lastBackup({ name, needs_backup: isNeeded, last_backup_at: at }) {
  if (!isNeeded) return at && age(at);
  const own = state.status.backups.find(({ subject }) => name.startsWith(`${subject}/`));
  const unpruned = own?.last_good?.prune_problem;
  return [
    h(
      "div.row",
      at ? age(at) : badge("no_backup", own && !own.failure ? "warn" : "bad"),
      own?.failure && badge("failed"),
    ),
    remark(own ? (own.failure ?? (unpruned && `Not pruned: ${unpruned}`)) : "None is scheduled."),
  ];
}

function standbyCopies({ standbys, missing_standby_count: missingCount }) {
  const copy = ({ node, copied_at: at, problem }) =>
    h(
      "div",
      { key: node },
      h("div.row", nodeLink(node), at ? age(at) : "no copy yet", problem && badge("failed")),
      remark(problem),
    );
  return [standbys.map(copy), missingCount > 0 && badge(`${missingCount} missing`, "warn")];
}

function volumes(own) {
  const cells = (volume) => [
    volume.name,
    badge(volume.state),
    nodeLink(volume.node),
    lastBackup(volume),
    standbyCopies(volume),
    volume.host_path,
  ];
  const headings = ["Volume", "State", "Node", "Last good backup", "Standbys", "Host path"];
  return card("Volumes", null, table(headings, own, cells));
}

function one({ name }) {
  const service = state.status.services.find((candidate) => candidate.name === name);
  if (!service) return missing(`service ${name}`);
  const own = state.status.volumes.filter((volume) => String(volume.name).startsWith(`${name}/`));
  const action = (label, mode) => mayChange([name]) && planLink(label, { mode, service: name });
  const logs = h("a.button", { href: url`#/logs/${name}` }, "Logs");
  const { project, revision, routes } = service;
  return [
    heading(name, serving(service), logs, action("Scale…", "scale"), action("Restart…", "restart")),
    h(
      "div.stack",
      service.waits.map((wait) => notice("busy", `Waiting for ${wait}`)),
      service.notes.map((note) => notice("plain", sentence(note))),
    ),
    h("section.card", facts({ Project: project, Revision: revision, Routes: listed(routes, 20) })),
    card("Replicas", null, replicaTable(replicasOf(service))),
    service.externals.length > 0 && externals(service.externals),
    own.length > 0 && volumes(own),
  ];
}

export const services = { view: all };
export const service = { view: one };
