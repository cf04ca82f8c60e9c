// The frame around the pages: signing in, navigation, and what concerns the whole fleet.

import { hasCredential, keepCredential } from "./api.js";
import { draw, h } from "./dom.js";
import { events } from "./events.js";
import { capitalised, clock, fleetLabel, number, sentence } from "./format.js";
import { logs } from "./logs.js";
import { node, nodes } from "./nodes.js";
import { operation, operations } from "./operations.js";
import { overview } from "./overview.js";
import {
  empty,
  field,
  icon,
  iconButton,
  logo,
  notice,
  restoreTheme,
  themeButton,
} from "./parts.js";
import { plan } from "./plan.js";
import { proxies, proxy } from "./proxies.js";
import { service, services } from "./services.js";
import { connect, refresh, signOut, state } from "./store.js";
import { missing } from "./widgets.js";

// Each has a page for all of its kind, and may have one for a single item. A page has a `view`,
// and may have `needs` and `enter`; all three are given the route.
const SECTIONS = new Map([
  ["overview", [overview]],
  ["nodes", [nodes, node]],
  ["services", [services, service]],
  ["proxies", [proxies, proxy]],
  ["operations", [operations, operation]],
  ["plan", [plan]],
  ["events", [events]],
  ["logs", [logs, logs]],
]);
const NOWHERE = { view: () => missing("such page") };

let route;

function readRoute() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const [first, name] = path.split("/");
  const section = first || "overview";
  const page = SECTIONS.get(section)?.[name ? 1 : 0] ?? NOWHERE;
  try {
    return {
      section,
      page,
      name: name && decodeURIComponent(name),
      query: new URLSearchParams(query),
    };
  } catch {
    return { section, page: NOWHERE };
  }
}

function navigate() {
  // `tidewall dashboard` hands over its key in the fragment, which no server or log sees.
  const key = location.hash.match(/^#key=(\w+)$/)?.[1];
  if (key) {
    signOut();
    keepCredential(key);
    history.replaceState(null, "", "#/");
  }
  const focused = document.activeElement?.id;
  route = readRoute();
  Object.assign(state, { page: {}, answers: new Map() });
  if (hasCredential()) route.page.enter?.(route);
  redraw();
  scrollTo(0, 0);
  // A control that led here keeps the focus, if the new page has it too.
  const target = document.getElementById(focused) ?? document.querySelector("main h1");
  target?.focus({ preventScroll: true });
  refresh();
}

function signIn(event) {
  event.preventDefault();
  const token = new FormData(event.target).get("token").trim();
  if (!/^twa1\.[\w.]+$/.test(token)) return signOut("an access token starts with twa1.");
  state.refusal = null;
  keepCredential(token);
  navigate();
}

function login() {
  const token = {
    name: "token",
    type: "password",
    required: true,
    autofocus: true,
    placeholder: "twa1.…",
  };
  return h(
    "div.login",
    h(
      "form.card",
      { onsubmit: signIn },
      h("div.brand", logo(), "Tidewall"),
      h("h1", "Sign in to your fleet"),
      state.refusal && notice("bad", sentence(state.refusal)),
      field("Access token", h("input", { ...token, autocomplete: "current-password" })),
      h("button.button.primary", { type: "submit" }, "Sign in"),
      h(
        "p.muted",
        "Run ",
        h("code", "tidewall dashboard"),
        " for a link that signs you in, or make a token:",
      ),
      h("pre.output", "tidewall token create --role read --name NAME"),
    ),
  );
}

function sidebar() {
  const link = (section) => {
    const count = state.status?.[section]?.length;
    return h(
      "a",
      { href: `#/${section}`, "aria-current": section === route.section && "page" },
      icon(section),
      capitalised(section),
      count > 0 && h("span.count", { class: section === "operations" && "live" }, number(count)),
    );
  };
  return h(
    "aside.sidebar",
    h("a.brand", { href: "#/" }, logo(), "Tidewall"),
    state.status &&
      h(
        "div.fleet-name.muted",
        { title: fleetLabel(state.status) },
        `Fleet ${state.status.fleet_name ?? state.status.fleet}`,
      ),
    h("nav", { "aria-label": "Pages" }, [...SECTIONS.keys()].map(link)),
    h(
      "div.account",
      h(
        "div.who",
        h(
          "strong",
          { title: state.me?.name },
          state.me?.name.replace(/^(token|administrator) /, ""),
        ),
        h("span.muted", state.me && `${state.me.role} role`),
      ),
      themeButton(),
      iconButton("out", "Sign out", () => signOut()),
    ),
  );
}

function content() {
  if (!state.status) return empty("Loading…");
  try {
    return route.page.view(route);
  } catch (error) {
    reportError(error);
    return notice("bad", `This page cannot be drawn: ${error.message}`);
  }
}

function banners() {
  const since = state.heardAt ? ` This is the fleet as it was at ${clock(state.heardAt)}.` : "";
  return h(
    "div.stack",
    state.outage && notice("bad", `${sentence(state.outage)}.${since} Trying again…`),
    state.status?.warnings.map((warning) => notice("warn", sentence(warning))),
  );
}

function redraw() {
  const app = document.getElementById("app");
  if (!hasCredential()) {
    document.title = "Sign in · Tidewall";
    return draw(app, h("div", { key: "login" }, login()));
  }
  document.title = `${route.name || capitalised(route.section)} · Tidewall`;
  const page = h("div.page", { key: location.hash, class: state.outage && "stale" }, content());
  draw(app, h("div.shell", sidebar(), h("main", banners(), page)));
}

addEventListener("keydown", (event) => {
  const filter = document.querySelector(".filter");
  if (event.key !== "/" || !filter || event.target.matches("input, select")) return;
  event.preventDefault();
  filter.focus();
});
addEventListener("hashchange", navigate);
restoreTheme();
connect(redraw, () => route.page.needs?.(route) ?? {});
navigate();
