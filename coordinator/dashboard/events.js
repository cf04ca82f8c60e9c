// What has happened, newest first.

import { url } from "./api.js";
import { h } from "./dom.js";
import { number, printable } from "./format.js";
import { empty, time } from "./parts.js";
import { state } from "./store.js";
import { filterBox, heading, matches } from "./widgets.js";

const MAX_SHOWN = 500;

export function eventList(events) {
  if (events.length === 0) return empty("No events.");
  const line = ({ id, at, operation, message }) =>
    h(
      "li",
      { key: id },
      time(at),
      h("span", printable(message)),
      operation != null && h("a", { href: url`#/operations/${operation}` }, `#${operation}`),
    );
  return h(
    "ol.events",
    events.slice(-MAX_SHOWN).reverse().map(line),
    events.length > MAX_SHOWN && h("li.muted", `and ${number(events.length - MAX_SHOWN)} earlier`),
  );
}

export const events = {
  view: () => [
    heading("Events", null, filterBox("Filter events")),
    h("section.card", eventList(state.events.filter((event) => matches(event.message)))),
  ],
};
