// A plan, for a person to judge.

import { h } from "./dom.js";
import { cores, counted, listed, number, printable, sentence, size, words } from "./format.js";
import { badge, card, empty, notice, reasons, table } from "./parts.js";
import { picture } from "./picture.js";
import { kindOf, stepsOf } from "./steps.js";

const MAX_CHANGES = 100;
const MAX_STEP_LINES = 4;
const MAX_NOTICES = 20;

const tallies = (steps) =>
  [...Map.groupBy(steps, (step) => step.kind)].map(([kind, { length }]) => {
    const { label, tone } = kindOf(kind);
    return { text: `${number(length)} ${label}`, tone };
  });

const tallyBadges = (steps) => tallies(steps).map(({ text, tone }) => badge(text, tone));

export function planSummary(plan) {
  if (!plan.executable) return counted(plan.blockers.length, "blocker");
  if (plan.changes.length === 0) return "No changes: the fleet is already as asked";
  const reloads = plan.proxies.filter((it) => it.verdict === "reload" && !it.starts).length;
  const counts = tallies(stepsOf(plan)).map(({ text }) => text);
  return [
    ...(counts.length ? counts : [counted(plan.changes.length, "change")]),
    counted(reloads, "proxy reload"),
  ].join(" · ");
}

function notices(tone, texts) {
  const more = texts.length - MAX_NOTICES;
  return [
    texts.slice(0, MAX_NOTICES).map((text) => notice(tone, text)),
    more > 0 && notice(tone, `and ${number(more)} more`),
  ];
}

export function planPicture(plan) {
  const steps = stepsOf(plan);
  const newNodes = plan.new_nodes ?? [];
  const launch = ({ name, group, capacity }) =>
    `Adds the node ${name} to group ${group}: ${cores(capacity.millicpu)} cores, ${size(capacity.memory)}`;
  const order = ({ host, directory }) => `Orders a certificate for ${host} from ${directory}`;
  const queue = ({ service, queued, restarted }) => {
    const waits = queued.map(
      (each) => `requests to ${each.service} wait for at most ${each.limit}`,
    );
    const restarts = restarted.map((name) => `${name} is then restarted`);
    return `While ${service} is down, ${[...waits, ...restarts].join("; ")}`;
  };
  const unnamed = plan.unnamed_services ?? [];
  const drawing = () => picture(steps, new Set(newNodes.map(({ name }) => name)));
  return h(
    "div.stack",
    notices(
      "bad",
      plan.blockers.map(({ message }) => `Blocked: ${message}`),
    ),
    notices("warn", plan.warnings.map(sentence)),
    notices("busy", (plan.queues ?? []).map(queue)),
    notices("busy", newNodes.map(launch)),
    notices("busy", (plan.certificates ?? []).map(order)),
    unnamed.length > 0 && notice("plain", `Not in the file, and kept: ${listed(unnamed, 20)}`),
    steps.length > 0 && card("What goes where", tallyBadges(steps), drawing()),
  );
}

function edit({ key, from, to }) {
  const line = (sign, tone, value) =>
    value != null &&
    h("div", { class: tone }, printable(`${sign} ${key}${value ? ` = ${value}` : ""}`));
  return [line("−", "bad", from), line("+", "good", to)];
}

function stepLine({ kind, service, slot, from, to }) {
  const where = from && to && from !== to ? `from ${from} to ${to}` : `on ${from ?? to}`;
  return h("p.muted", `${service}/${slot} ${kindOf(kind).label} ${where}`);
}

function stepList(steps) {
  if (steps.length <= MAX_STEP_LINES) return steps.length > 0 && h("div", steps.map(stepLine));
  const cells = (step) => [step.slot, badge(step.kind, kindOf(step.kind).tone), step.from, step.to];
  const summary = tallies(steps).map(({ text }) => text);
  const headings = ["Slot", "Step", "Before", "After"];
  return h("details", h("summary", summary.join(", ")), table(headings, steps, cells));
}

const change = ({ target, kind, edits = [] }, steps = []) =>
  h(
    "div.change",
    h("div.row", h("strong", target), badge(kind)),
    edits.length > 0 && h("div.edits", edits.map(edit)),
    stepList(steps),
  );

function forecast(proxy) {
  if (proxy.starts) {
    return h("div.change", h("strong", proxy.name), h("p.muted", "Starts a proxy for its calls"));
  }
  const ops = proxy.ops.map(({ kind, count }) => `${number(count)} ${words(kind)}`).join(", ");
  const what = {
    reload: "Reloads, without dropping a connection",
    runtime: `No reload. At run time: ${ops}`,
    file_only: "No reload, and nothing to do at run time",
  };
  return h(
    "div.change",
    h("div.row", h("strong", proxy.name), badge(proxy.verdict)),
    h("p.muted", what[proxy.verdict]),
    reasons(proxy),
  );
}

// A plan's other keys are shown as they are, so that no one approves what the page has left out.
const KNOWN_KEYS = `version kind mode plan_id created_at fleet input_revision targets executable
  requires_review blockers changes moves services impacts new_nodes certificates proxies queues
  unnamed_services unnamed_service_count warnings artifacts intent fleet_name`.split(/\s+/);

function leftovers(plan) {
  const says = ([key, value]) => !KNOWN_KEYS.includes(key) && value && value.length !== 0;
  const entry = ([key, value]) =>
    h("div.change", h("strong", words(key)), h("pre.output", JSON.stringify(value, null, 2)));
  const entries = Object.entries(plan).filter(says);
  return entries.length > 0 && card("Also in this plan", null, entries.map(entry));
}

export function planDetails(plan) {
  const steps = Map.groupBy(stepsOf(plan), (step) => step.service);
  const changes = plan.changes
    .slice(0, MAX_CHANGES)
    .map((each) => change(each, steps.get(each.target)));
  const more = plan.changes.length - MAX_CHANGES;
  const rest =
    more > 0 && empty(`and ${number(more)} more, which \`tidewall apply --dry-run\` lists`);
  return h(
    "div.columns",
    changes.length > 0 && card("Changes", null, changes, rest),
    plan.proxies.length > 0 && card("Proxies", null, plan.proxies.map(forecast)),
    leftovers(plan),
  );
}
