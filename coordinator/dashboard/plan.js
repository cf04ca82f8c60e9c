// Makes a plan or opens a saved one, and approves it. The address says what to plan, so that other
// pages can link to a plan; only the Approve button changes anything.

import { call, url } from "./api.js";
import { h } from "./dom.js";
import { fleetLabel, listed, modeName, short, size } from "./format.js";
import { badge, button, empty, field, notice, select } from "./parts.js";
import { planDetails, planPicture, planSummary } from "./review.js";
import { isAdmin, mayChange, redraw, remember, state } from "./store.js";
import { failure, heading } from "./widgets.js";

const MAX_PLAN_BYTES = 64 * 2 ** 20;

// What each mode asks for, and how that reads as an intent.
const onNode = { asks: ["node"], intent: ({ node }) => ({ nodes: [node] }) };
const onProxy = { asks: ["proxy"], intent: ({ proxy }) => ({ proxy }) };
const MODES = new Map([
  [
    "scale",
    {
      asks: ["service", "count"],
      intent: ({ service, count }) => ({ service, count: Number(count) }),
    },
  ],
  ["restart", { asks: ["service"], intent: ({ service }) => ({ service }) }],
  ["drain", onNode],
  ["rebalance", { asks: [], intent: () => ({}) }],
  ["cordon", onNode],
  ["uncordon", onNode],
  ["drain_proxy", onProxy],
  ["return_proxy", onProxy],
]);

const requestId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) =>
    byte.toString(16).padStart(2, "0"),
  ).join("");

/** `load` gives the plan's text. A result that comes after the person has moved on is dropped. */
async function review(load, check) {
  const draft = { isLoading: true, request: requestId() };
  state.page.draft = draft;
  redraw();
  try {
    draft.text = await load();
    draft.plan = readPlan(draft.text);
    await check?.(draft);
  } catch (error) {
    draft.error = error;
  }
  draft.isLoading = false;
  redraw();
}

function readPlan(text) {
  try {
    const plan = JSON.parse(text);
    // Drawing it once finds whatever it lacks.
    if (typeof plan.plan_id === "string" && planPicture(plan) && planDetails(plan)) return plan;
  } catch {
    // The error below says more than the parser's.
  }
  throw new Error("this is not a plan. `tidewall plan FILE --out PLAN` saves one");
}

function enter({ query }) {
  const mode = MODES.get(query.get("mode"));
  if (!mode?.asks.every((name) => query.get(name))) return;
  const intent = { mode: query.get("mode"), ...mode.intent(Object.fromEntries(query)) };
  review(() => call("POST", "/v1/plans", JSON.stringify(intent)));
}

function open(event) {
  const [file] = event.target.files;
  if (!file) return;
  const load = async () => {
    if (file.size > MAX_PLAN_BYTES)
      throw new Error(`${file.name} is over the limit of ${size(MAX_PLAN_BYTES)}`);
    return await file.text();
  };
  const check = ({ text, plan }) =>
    state.me.role !== "read" && plan.executable && call("POST", "/v1/plans/check", text);
  review(load, check);
  event.target.value = "";
}

function preview(event) {
  event.preventDefault();
  const query = new URLSearchParams(new FormData(event.target));
  if (location.hash === `#/plan?${query}`) enter({ query });
  else location.assign(`#/plan?${query}`);
}

async function approve(draft) {
  Object.assign(draft, { isSubmitting: true, refusal: null });
  redraw();
  try {
    // The same request id each time, so that approving again after a timeout takes effect once.
    const body = `{"request": "${draft.request}", "plan": ${draft.text}}`;
    const operation = JSON.parse(await call("POST", "/v1/operations", body));
    location.assign(operation ? url`#/operations/${operation.id}` : "#/operations");
  } catch (error) {
    Object.assign(draft, { isSubmitting: false, refusal: error });
    redraw();
  }
}

function save({ text, plan }) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  Object.assign(document.createElement("a"), {
    href,
    download: `plan-${short(plan.plan_id)}.json`,
  }).click();
  URL.revokeObjectURL(href);
}

function form(query) {
  const { services, nodes, proxies } = state.status;
  const chosen = (name) => state.page[name] ?? query.get(name);
  const choice = (label, name, choices) => {
    // A plan on show must never be taken for that of another choice.
    const onchange = (event) => remember({ [name]: event.target.value, draft: null });
    return field(
      label,
      select({ key: name, id: name, name, required: true, onchange }, choices, chosen(name)),
    );
  };
  const names = (items) => items.map(({ name }) => name);
  const own = services.filter(({ name }) => mayChange([name]));
  const modes = [...MODES.keys()].filter(
    (name) => isAdmin() || MODES.get(name).asks.includes("service"),
  );
  const service = own.find(({ name }) => name === chosen("service")) ?? own[0];
  const count = {
    key: service?.name,
    id: "count",
    name: "count",
    type: "number",
    min: 0,
    required: true,
    value: query.get("count") ?? service?.wanted,
    oninput: () => remember({ draft: null }),
  };
  const fields = {
    service: () => choice("Service", "service", names(own)),
    node: () => choice("Node", "node", names(nodes)),
    proxy: () => choice("Proxy", "proxy", names(proxies)),
    count: () => field("Replicas", h("input", count)),
  };
  const { asks } = MODES.get(chosen("mode")) ?? MODES.get("scale");
  return h(
    "form.card.padded.row.ask",
    { onsubmit: preview },
    choice(
      "Change",
      "mode",
      modes.map((name) => [name, modeName(name)]),
    ),
    asks.map((name) => fields[name]()),
    h("button.button", { key: "preview", id: "preview", type: "submit" }, "Preview"),
  );
}

function decision(draft) {
  const { plan, error, isSubmitting } = draft;
  const changesSomething = plan.requires_review ?? plan.changes.length > 0;
  const mayApprove = state.me.role !== "read" && !error && plan.executable && changesSomething;
  const approval = { type: "button", disabled: isSubmitting, onclick: () => approve(draft) };
  return h(
    "section.card.padded.row",
    h(
      "div",
      h(
        "div.row",
        h("h2", `${modeName(plan.mode)} ${listed(plan.targets)}`),
        !plan.executable && badge("blocked"),
      ),
      h("p.muted", h("code", short(plan.plan_id)), " · ", planSummary(plan)),
      h("p.muted", "For the fleet ", h("strong", fleetLabel(plan))),
    ),
    h(
      "div.row.actions",
      button("Save", () => save(draft)),
      mayApprove && h("button.button.primary", approval, "Approve"),
    ),
  );
}

function outcome(draft) {
  if (!draft)
    return empty(
      "A plan shows what would start, move and stop, and what each proxy would do. Nothing changes until it is approved.",
    );
  if (draft.isLoading) return empty("Planning…");
  const { plan } = draft;
  if (!plan) return failure(draft.error);
  return [
    decision(draft),
    failure(draft.error ?? draft.refusal),
    state.me.role === "read" &&
      notice(
        "plain",
        "This token may only read, so the file has not been checked against the fleet.",
      ),
    planPicture(plan),
    planDetails(plan),
  ];
}

const view = ({ query }) => [
  heading(
    "Plan",
    null,
    h("label.button", "Open a saved plan…", h("input.unseen", { type: "file", onchange: open })),
  ),
  state.me.role !== "read" && form(query),
  outcome(state.page.draft),
];

export const plan = { view, enter };
