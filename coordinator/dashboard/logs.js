// A service's output, from all of its replicas or from one slot.

import { url } from "./api.js";
import { h } from "./dom.js";
import { printable } from "./format.js";
import { button, empty, notice, select, time } from "./parts.js";
import { noServices } from "./services.js";
import { remember, state } from "./store.js";
import { answered, filterBox, heading, matches } from "./widgets.js";

const TAIL = 500;

const serviceOf = ({ name }) => name || state.status?.services[0]?.name;

function pathOf(route) {
  const slot = route.query.has("slot") ? url`&slot=${route.query.get("slot")}` : "";
  return url`/v1/services/${serviceOf(route)}/logs?tail=${TAIL}` + slot;
}

function lines(service, log) {
  const chosen = log.lines.filter((line) => matches(line.text));
  const line = ({ at, slot, node, replica, text }) =>
    h(
      "div",
      time(at),
      h("span.source", { title: `on ${node}` }, slot ? `${service}/${slot}` : `run ${replica}`),
      h("span.text", printable(text)),
    );
  const all = chosen.length > 0 ? h("div", chosen.map(line)) : empty("No lines.");
  return [
    h("div.log.card", { tabindex: 0, role: "region", "aria-label": `Log of ${service}` }, all),
    log.warnings.map((warning) => notice("warn", `No log from ${warning}`)),
  ];
}

function view(route) {
  const { services } = state.status;
  const name = serviceOf(route);
  if (!name) return [heading("Logs"), noServices()];
  const replicas = services.find((service) => service.name === name)?.replicas ?? [];
  const slots = [...new Set(replicas.map(({ slot }) => String(slot)))];
  const go = (hash) => (event) => location.assign(hash(event.target.value));
  const toService = go((chosen) => url`#/logs/${chosen}`);
  const toSlot = go((slot) => url`#/logs/${name}` + (slot && url`?slot=${slot}`));
  const { paused } = state.page;
  return [
    heading(
      "Logs",
      null,
      select(
        { id: "service", "aria-label": "Service", onchange: toService },
        services.map((service) => service.name),
        name,
      ),
      select(
        { id: "slot", "aria-label": "Slot", onchange: toSlot },
        [["", "All slots"], ...slots.map((slot) => [slot, `Slot ${slot}`])],
        route.query.get("slot"),
      ),
      filterBox(`Filter the last ${TAIL} lines`),
      button(paused ? "Follow" : "Pause", () => remember({ paused: !paused })),
    ),
    answered(pathOf(route), (log) => lines(name, log)),
  ];
}

export const logs = {
  view,
  needs: (route) => ({ live: serviceOf(route) && !state.page.paused ? [pathOf(route)] : [] }),
};
