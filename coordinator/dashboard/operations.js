// Operations as they run, and those that have ended.

import { call, url } from "./api.js";
import { h } from "./dom.js";
import { eventList } from "./events.js";
import { capitalised, listed, modeName, number, sentence, share, short, span } from "./format.js";
import { badge, bar, button, card, empty, facts, notice, table, time, toneOf } from "./parts.js";
import { planDetails, planPicture } from "./review.js";
import { isAdmin, mayChange, refresh, remember, state } from "./store.js";
import { answered, confirmed, failure, heading, output } from "./widgets.js";

const LIST = "/v1/operations";
const MAX_WAITS = 3;

const pathOf = (id) => url`/v1/operations/${id}`;
const titleOf = ({ mode, targets }) => `${modeName(mode)} ${listed(targets)}`;
const link = (operation) => h("a", { href: url`#/operations/${operation.id}` }, titleOf(operation));

async function steer(id, action) {
  const error = await call("POST", `${pathOf(id)}/${action}`).then(
    () => null,
    (problem) => problem,
  );
  remember({ steering: { id, error } });
  refresh();
}

async function abort(operation) {
  const consequence = `${titleOf(operation)} stops here. What it has changed is rolled back, where that can be done.`;
  if (await confirmed(`Abort operation ${operation.id}?`, consequence, "Abort operation")) {
    await steer(operation.id, "abort");
  }
}

function controls(operation) {
  if (!mayChange(operation.targets) || operation.state === "rolling_back") return null;
  const action = operation.state === "paused" ? "resume" : "pause";
  return [
    button(capitalised(action), () => steer(operation.id, action)),
    button("Abort", () => abort(operation), "danger"),
  ];
}

export function operationCard(operation) {
  const { id, done_count: done, slot_count: all, approver, waits } = operation;
  const { steering } = state.page;
  const count = all > 0 ? `${number(done)} of ${number(all)} done · ` : "";
  return h(
    "section.card.operation",
    { key: id },
    h(
      "div.row",
      badge(operation.state),
      h("h2", link(operation)),
      h("span.muted", `${count}${span(operation.started_at)} · approved by ${approver}`),
      h("div.row.actions", controls(operation)),
    ),
    bar(share(done, all), toneOf(operation.state)),
    waits.slice(0, MAX_WAITS).map((wait) => h("p.muted", `Waiting for ${wait}`)),
    steering?.id === id && failure(steering.error),
  );
}

function history(operations) {
  const ended = operations.filter((operation) => operation.ended_at).reverse();
  const cells = (operation) => [
    operation.id,
    link(operation),
    badge(operation.state),
    time(operation.started_at),
    span(operation.started_at, operation.ended_at),
    operation.approver,
  ];
  const headings = ["#", "Change", "Result", "Started", "Took", "Approved by"];
  return ended.length > 0 ? table(headings, ended, cells, ({ id }) => id) : empty("None yet.");
}

const all = () => [
  heading("Operations"),
  h("div.stack", state.status.operations.map(operationCard)),
  card("Ended", null, answered(LIST, history)),
];

function whatFailed({ reason, output: lines, leftovers }) {
  const waits = leftovers.map((wait) => h("p", `The roll-back still waits for ${wait}`));
  return notice("bad", h("p", sentence(reason)), output(lines), waits);
}

function requests({ served, failed, queued, longest_wait_ms: longest, partial }) {
  const wait = queued > 0 ? ` for at most ${longest} ms` : "";
  const gap = partial ? "; not every proxy's count is in that" : "";
  return `${served} served, ${failed} failed, ${queued} queued${wait}${gap}`;
}

function details(operation) {
  const { id, started_at: started, ended_at: ended } = operation;
  const summary = facts({
    Operation: id,
    Plan: h("code", short(operation.plan_id)),
    "Approved by": operation.approver,
    Started: time(started),
    Took: ended && span(started, ended),
    Requests: operation.traffic && requests(operation.traffic),
  });
  return [
    heading(titleOf(operation), ended && badge(operation.state)),
    ended ? h("section.card", summary) : operationCard(operation),
    operation.failure && whatFailed(operation.failure),
    // A plan shows definitions, which only an administrator may read back.
    h(
      "div.stack",
      isAdmin() && answered(`${pathOf(id)}/plan`, (plan) => [planPicture(plan), planDetails(plan)]),
    ),
    card("Events", null, eventList(operation.events)),
  ];
}

export const operations = { view: all, needs: () => ({ live: [LIST] }) };
export const operation = {
  view: ({ name }) => answered(pathOf(name), details),
  needs: ({ name }) => ({ live: [pathOf(name)], once: isAdmin() ? [`${pathOf(name)}/plan`] : [] }),
};
