// Two fleet files and a HAProxy version in; the planner's decision out, as one types.

import { draw, h } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { counted, number, printable } from "./format.js";
import { compared } from "./lines.js";
import {
  badge,
  card,
  empty,
  field,
  logo,
  notice,
  reasons,
  restoreTheme,
  select,
  themeButton,
  toneOf,
} from "./parts.js";

const VERSIONS = ["2.6", "2.8", "3.0", "3.2", "3.4"];
const MAX_LINES = 5000;
const MEANINGS = {
  runtime: "No reload: the running HAProxy is changed through its socket.",
  file_only: "No reload, and nothing to do at run time.",
  reload: "A new HAProxy worker starts, and the old one finishes its connections.",
};

const worker = new Worker("worker.js", { type: "module" });
const state = { answer: null, file: null, isBusy: false, isOutdated: false };

// One question at a time: of those that come meanwhile, only the last is asked.
function ask() {
  state.isOutdated = state.isBusy;
  if (state.isBusy) return;
  state.isBusy = true;
  worker.postMessage(Object.fromEntries(new FormData(document.forms[0])));
  redraw();
}

worker.onmessage = ({ data }) => {
  Object.assign(state, { answer: data, isBusy: false });
  if (state.isOutdated) ask();
  else redraw();
};

worker.onerror = () => {
  state.answer = { error: { message: "worker.js cannot be loaded" } };
  redraw();
};

function load(example) {
  for (const [name, text] of Object.entries(EXAMPLES.get(example))) {
    document.forms[0].elements[name].value = text;
  }
  state.file = null;
  ask();
}

function editor(name, title) {
  const isAtFault = state.answer?.error?.file === `${name}.toml`;
  const attributes = {
    name,
    "aria-label": title,
    "aria-invalid": String(isAtFault),
    spellcheck: "false",
    wrap: "off",
  };
  return card(title, h("code.muted", `${name}.toml`), h("textarea", attributes));
}

const inputs = () =>
  h(
    "form.stack",
    { oninput: ask, onsubmit: (event) => event.preventDefault(), autocomplete: "off" },
    h(
      "div.row",
      field(
        "Example",
        select({ id: "example", onchange: (event) => load(event.target.value) }, [
          ...EXAMPLES.keys(),
        ]),
      ),
      field(
        "HAProxy",
        select({ name: "haproxy_version", onchange: ask }, VERSIONS, VERSIONS.at(-1)),
      ),
      field(
        "Variables",
        h("input", { name: "vars", placeholder: "NAME=VALUE …", spellcheck: "false" }),
      ),
    ),
    h("div.pair", editor("old", "Before"), editor("new", "After")),
  );

const listing = (lines, view) => [
  h("div.code", { tabindex: 0 }, lines.slice(0, MAX_LINES).map(view)),
  lines.length > MAX_LINES && empty(`and ${number(lines.length - MAX_LINES)} more lines`),
];

function configuration(files) {
  const isChanged = (file) => file.before !== file.after;
  const used = files.filter((file) => file.before || file.after);
  const open = used.find(({ name }) => name === state.file) ?? used.find(isChanged) ?? used[0];
  const tab = (file) => {
    const onclick = () => {
      state.file = file.name;
      redraw();
    };
    const attributes = {
      key: file.name,
      type: "button",
      onclick,
      "aria-pressed": String(file === open),
    };
    return h(
      "button.tab",
      attributes,
      file.name,
      isChanged(file) && h("span.mark", { title: "Changed" }, " ●"),
    );
  };
  const tones = { "+": "good", "−": "bad" };
  const line = ([sign, text]) => h("div", { class: tones[sign] }, `${sign} ${printable(text)}`);
  return card(
    "Rendered configuration",
    h("span.muted", `${counted(used.filter(isChanged).length, "file")} changed`),
    h("div.tabs", used.map(tab)),
    listing(compared(open.before, open.after), line),
  );
}

function outcome(answer) {
  if (!answer) return empty("Loading the planner…");
  const { error, diff, ops, files } = answer;
  if (error)
    return notice("bad", h("p", error.message), error.excerpt && h("pre.output", error.excerpt));
  const verdict = h("div.row", badge(diff.verdict), h("strong", MEANINGS[diff.verdict]));
  const op = (text) => h("div.op", text);
  return [
    notice(toneOf(diff.verdict), verdict, reasons(diff)),
    ops.length > 0 &&
      card("Runtime ops, in order", h("span.muted", counted(ops.length, "op")), listing(ops, op)),
    configuration(files),
  ];
}

function redraw() {
  const about =
    "Would this change reload HAProxy? The planner itself answers, in your browser. Nothing is sent anywhere.";
  draw(
    document.getElementById("app"),
    h(
      "header.row",
      h("h1.brand", logo(), "Tidewall playground"),
      h("p.muted", about),
      h("div.actions", themeButton()),
    ),
    h(
      "main",
      inputs(),
      h("div.stack", { id: "outcome", "aria-busy": String(state.isBusy) }, outcome(state.answer)),
    ),
  );
}

restoreTheme();
redraw();
load([...EXAMPLES.keys()][0]);
