// Pieces that several of the dashboard's pages share.

import { url } from "./api.js";
import { draw, h } from "./dom.js";
import { counted, printable, sentence } from "./format.js";
import { badge, button, card, empty, notice, table } from "./parts.js";
import { remember, state } from "./store.js";

const PALETTE_SIZE = 10;

/** The class that gives a service its colour, the same on every page. */
export const hue = (service) =>
  `hue-${(state.hues.get(service) ?? state.hues.size) % PALETTE_SIZE}`;

export const dot = (service) => h("i.dot", { class: hue(service) });

export const nodeLink = (name) => h("a", { href: url`#/nodes/${name}` }, name);

export const serviceLink = (name) =>
  h("a.named", { href: url`#/services/${name}` }, dot(name), name);

export const planLink = (label, query, kind) =>
  h("a.button", { class: kind, href: `#/plan?${new URLSearchParams(query)}` }, label);

export const heading = (title, beside, ...actions) =>
  h("div.heading", h("h1", { tabindex: -1 }, title), beside, h("div.row.actions", actions));

export const missing = (what) => [heading("Not found"), empty(`There is no ${what}.`)];

export const failure = (error) => error && notice("bad", sentence(error.message));

export const output = (lines) =>
  lines?.length > 0 && h("pre.output", lines.map(printable).join("\n"));

/** Shows what the page asked for, once it has come. */
export function answered(path, view) {
  const answer = state.answers.get(path);
  if (!answer) return empty("Loading…");
  return answer.error ? failure(answer.error) : view(answer.value);
}

export const filterBox = (label) =>
  h("input.filter", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    oninput: (event) => remember({ filter: event.target.value }),
  });

/** Whether each word in the filter box is somewhere in the texts. */
export function matches(...texts) {
  const wanted = state.page.filter?.toLowerCase().split(/\s+/) ?? [];
  return wanted.every((word) => texts.flat().join(" ").toLowerCase().includes(word));
}

export const whyPath = (name) => url`/v1/why?name=${name}`;

export function why(name, kind) {
  const reasons = ({ subjects }) => {
    const lines = subjects.filter((s) => s.kind === kind).flatMap((subject) => subject.reasons);
    const items = lines.map((line) => h("li", sentence(line)));
    return lines.length > 0 ? h("ul.reasons.padded", items) : empty("Nothing to explain.");
  };
  return card("Why it is so", null, answered(whyPath(name), reasons));
}

export function replicaTable(replicas) {
  if (replicas.length === 0) return empty("No replicas.");
  const trouble = (replica) => [
    replica.failure_count > 0 && `${counted(replica.failure_count, "failure")}; last, `,
    replica.reason && `it ${replica.reason}`,
    replica.state !== "serving" && output(replica.output),
  ];
  const cells = (replica) => [
    h(
      "a.named",
      { href: url`#/logs/${replica.service}?slot=${replica.slot}`, title: "Show its log" },
      dot(replica.service),
      `${replica.service}/${replica.slot}`,
    ),
    badge(replica.state),
    nodeLink(replica.node),
    h("code", replica.address),
    replica.revision,
    h("code", replica.pid),
    h("div.remark", trouble(replica)),
  ];
  const headings = ["Replica", "State", "Node", "Address", "Revision", "PID", "Trouble"];
  return table(headings, replicas, cells, (replica) => replica.id);
}

/** Resolves to whether the person agreed. */
export function confirmed(question, consequence, verb) {
  const host = document.getElementById("dialog");
  return new Promise((resolve) => {
    const onclose = (event) => {
      draw(host);
      resolve(event.target.returnValue === "yes");
    };
    const close = (answer) => () => host.firstChild.close(answer);
    const choices = [button("Cancel", close("no")), button(verb, close("yes"), "danger")];
    const content = [h("h2", question), h("p", consequence), h("div.row.actions", choices)];
    draw(host, h("dialog.card", { onclose, "aria-label": question }, content));
    host.firstChild.showModal();
  });
}
