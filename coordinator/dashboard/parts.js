// The pieces that every page is made of. The playground uses them too.

import { h } from "./dom.js";
import { clock, number, percent, words } from "./format.js";

const TONES = {
  good: [
    "ready",
    "serving",
    "succeeded",
    "in_sync",
    "runtime",
    "converged",
    "in_use",
    "valid",
    "create",
  ],
  busy: ["running", "starting", "joining", "pending", "stopping", "changing", "move"],
  warn: ["draining", "cordoned", "paused", "rolling_back", "reload", "reload_due", "behind"],
  bad: ["lost", "failed", "unhealthy", "down", "expired", "blocked", "remove"],
};

/** A state that this page does not know is shown plainly. */
export const toneOf = (state) =>
  Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "plain";

export const badge = (state, tone = toneOf(state)) =>
  h("span.badge", { class: tone }, words(state));

export const notice = (tone, ...content) =>
  h("div.notice", { class: tone, role: tone === "bad" ? "alert" : "status" }, content);

export const empty = (...content) => h("p.empty", content);

export const card = (title, aside, ...content) =>
  h("section.card", h("header", h("h2", title), h("div.row", aside)), content);

export const time = (at) => h("time", { datetime: at, title: at }, clock(at));

export const field = (label, control) => h("label.field", h("span", label), control);

export const button = (label, onclick, kind) =>
  h("button.button", { type: "button", class: kind, onclick }, label);

export const bar = (share, tone = share >= 0.9 ? "warn" : "accent") =>
  h("span.bar", { class: tone }, h("span", { style: `width: ${percent(share)}` }));

/** `choices` are values, or pairs of a value and its label. */
export function select(attributes, choices, chosen) {
  const option = ([value, label = value]) =>
    h("option", { key: value, value, selected: value === chosen }, label);
  return h(
    "select",
    attributes,
    choices.map((choice) => option([choice].flat())),
  );
}

/** Entries without a value are left out. */
export function facts(entries) {
  const known = Object.entries(entries).filter(([, value]) => value != null && value !== "");
  return h(
    "dl.facts",
    known.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}

const MAX_ROWS = 500;

/** The first cell of `cells(item)` names its row. */
export function table(headings, items, cells, keyOf = () => undefined) {
  const row = (item) =>
    h(
      "tr",
      { key: keyOf(item) },
      cells(item).map((cell) => h("td", cell)),
    );
  const head = headings.map((heading) => h("th", { scope: "col" }, heading));
  return h(
    "div.scroll",
    h("table", h("thead", h("tr", head)), h("tbody", items.slice(0, MAX_ROWS).map(row))),
    items.length > MAX_ROWS && empty(`The first ${MAX_ROWS} of ${number(items.length)}.`),
  );
}

export function reasons({ reasons: all, omitted_reason_count: omitted }) {
  const items = all.map((reason) => h("li", reason.message));
  return all.length > 0 && h("ul.reasons", items, omitted > 0 && h("li", `and ${omitted} more`));
}

const ICONS = {
  overview: "M3 3h7v9H3zM14 3h7v5h-7zM14 12h7v9h-7zM3 16h7v5H3z",
  nodes: "M3 4h18v7H3zM3 14h18v7H3zM7 7.5h.01M7 17.5h.01",
  services: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  proxies: "M3 12h6M9 12l5-7h7M9 12h12M9 12l5 7h7",
  operations: "M3 12h4l3-8 4 16 3-8h4",
  plan: "M3 6h4c5 0 5 12 10 12h4M3 18h4c5 0 5-12 10-12h4",
  events: "M12 3a9 9 0 100 18 9 9 0 000-18zM12 7v5l3 2",
  logs: "M4 6l6 6-6 6M13 18h7",
  theme: "M20 14A8.5 8.5 0 1110 4a7 7 0 0010 10z",
  out: "M10 4H4v16h6M15 7l5 5-5 5M20 12H9",
};

export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, h("path", { d: ICONS[name] }));

export const iconButton = (name, label, onclick) =>
  h(
    "button.button.quiet",
    { type: "button", title: label, "aria-label": label, onclick },
    icon(name),
  );

export const logo = () => h("img.logo", { src: import.meta.resolve("./icon.svg"), alt: "" });

export function restoreTheme() {
  document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
}

/** Going back to the system's theme forgets the choice, so that the page follows it again. */
export function themeButton() {
  return iconButton("theme", "Switch between light and dark", () => {
    const other = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
    if (localStorage.getItem("theme") === other) localStorage.removeItem("theme");
    else localStorage.setItem("theme", other);
    restoreTheme();
  });
}
