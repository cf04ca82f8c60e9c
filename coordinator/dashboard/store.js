// What the page knows, and the loop that keeps it fresh.

import { forgetCredential, get, hasCredential } from "./api.js";
import { naturally } from "./format.js";

const KEPT_EVENTS = 5000;

const blank = () => ({
  /** Who is signed in: `name`, `role`, and for a deploy token `services`. */
  me: null,
  /** Why signing in failed, or why it is needed again. */
  refusal: null,
  status: null,
  /** The replicas of each node, by its name. */
  tenants: new Map(),
  /** The place of each service in the palette. */
  hues: new Map(),
  events: [],
  heardAt: null,
  /** Why the last refresh failed. */
  outage: null,
  /** Answers that the open page asked for, by path: `{ value }` or `{ error }`. */
  answers: new Map(),
  /** What the open page remembers, such as its filter. */
  page: {},
});

export const state = blank();

let hooks;
let timer;
// Rises with each refresh, so that a late answer to an earlier one is dropped.
let round = 0;

/** `needs()` gives the open page's paths: `live` ones are asked for each time, `once` ones once. */
export function connect(redraw, needs) {
  hooks = { redraw, needs };
  document.addEventListener("visibilitychange", refresh);
}

export const redraw = () => hooks.redraw();

export function remember(changes) {
  Object.assign(state.page, changes);
  redraw();
}

export function signOut(refusal = null) {
  round += 1;
  forgetCredential();
  Object.assign(state, blank(), { refusal });
  redraw();
}

export const isAdmin = () => state.me.role === "admin";

function isListed(name) {
  const service = state.status.services.find((it) => it.name === name || it.stored_name === name);
  const full = service && `${name.split(".")[0]}.${service.project}`;
  return [service?.stored_name ?? name, full].some((it) => state.me.services.includes(it));
}

/** Only decides which buttons to show: the coordinator checks each call itself. */
export const mayChange = (services) =>
  isAdmin() || (state.me.role === "deploy" && services.every(isListed));

function take(status) {
  status.nodes.sort((a, b) => naturally(a.group, b.group) || naturally(a.name, b.name));
  state.status = status;
  for (const service of status.services) service.name = service.unique_name;
  state.hues = new Map(status.services.map((service, index) => [service.name, index]));
  const replicas = status.services.flatMap((service) =>
    service.replicas.map((replica) => ({ ...replica, service: service.name })),
  );
  state.tenants = Map.groupBy(replicas, (replica) => replica.node);
}

const answer = (path) =>
  get(path).then(
    (value) => [path, { value }],
    (error) => [path, { error }],
  );

export async function refresh() {
  clearTimeout(timer);
  if (!hasCredential() || (document.hidden && state.status)) return;
  round += 1;
  const [mine, began] = [round, performance.now()];
  try {
    const me = state.me ?? (await get("/v1/whoami"));
    if (mine !== round) return;
    state.me = me;
    const { live = [], once = [] } = hooks.needs();
    // After an outage the coordinator may have been restored, and count its events anew.
    const known = state.outage ? [] : state.events;
    const isMissing = (path) => !state.answers.get(path)?.value;
    const [status, events, ...answers] = await Promise.all([
      get("/v1/status"),
      get(`/v1/events?after=${known.at(-1)?.id ?? 0}`),
      ...[...live, ...once.filter(isMissing)].map(answer),
    ]);
    if (mine !== round) return;
    const isFirst = !state.status;
    take(status);
    state.events = [...known, ...events].slice(-KEPT_EVENTS);
    state.answers = new Map([...state.answers, ...answers]);
    Object.assign(state, { outage: null, heardAt: new Date().toISOString() });
    // What a page needs may depend on the status.
    if (isFirst) setTimeout(refresh);
  } catch (error) {
    if (mine !== round) return;
    if (error.status === 401) return signOut(error.message);
    state.outage = error.message;
  }
  // A large fleet is asked less often, so that an open tab never keeps its coordinator busy.
  const pace = state.status?.operations.length ? 500 : 2000;
  timer = setTimeout(refresh, Math.min(Math.max(pace, 4 * (performance.now() - began)), 15000));
  redraw();
}
