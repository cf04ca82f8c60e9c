// Numbers, times and names, as people read them.

export const number = (count) => Number(count).toLocaleString("en");

export const counted = (count, one, many = `${one}s`) =>
  `${number(count)} ${count === 1 ? one : many}`;

export const words = (name) => String(name).replaceAll("_", " ");

export const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** For the coordinator's messages, which may begin with a name, whose case must stay. */
export const sentence = (text) =>
  /^(an?|at|its?|no|the|there|this) /.test(text) ? capitalised(text) : text;

export const percent = (share) => `${Math.round(share * 100)}%`;

export const share = (part, whole) => (whole > 0 ? Math.min(part / whole, 1) : 0);

export const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

export const cores = (millicpu) => number(Math.round(millicpu / 10) / 100);

export const short = (digest) => String(digest).split(":").at(-1).slice(0, 12);

export function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  return `${number(Math.round((bytes / 1024 ** power) * 10) / 10)} ${units[power]}`;
}

export function span(from, to) {
  const seconds = Math.max(((to ? Date.parse(to) : Date.now()) - Date.parse(from)) / 1000, 0);
  if (seconds < 90) return `${to && seconds < 10 ? seconds.toFixed(1) : Math.floor(seconds)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86400)} days`;
}

const TIME = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DAY = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" });

/** Local time, with the day unless that is today. */
export function clock(timestamp) {
  const date = new Date(timestamp);
  if (Number.isNaN(date.getTime())) return String(timestamp);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? TIME.format(date) : `${DAY.format(date)} ${TIME.format(date)}`;
}

export function listed(names, most = 4) {
  const more = names.length > most ? ` and ${number(names.length - most)} more` : "";
  return names.slice(0, most).join(", ") + more;
}

/** Without colour codes, and with control characters unable to hide or reorder text. */
export const printable = (text) =>
  text.replace(/\p{Cc}\[[\d;]*m/gu, "").replace(/(?!\t)[\p{Cc}\p{Bidi_Control}]/gu, "\ufffd");

const COLLATOR = new Intl.Collator("en", { numeric: true });

/** `node-2` comes before `node-10`. */
export const naturally = COLLATOR.compare;

const COMMANDS = new Map([
  ["drain_proxy", "drain proxy"],
  ["return_proxy", "return proxy"],
  ["upgrade_proxies", "upgrade proxies"],
]);

export const modeName = (mode) => capitalised(COMMANDS.get(mode) ?? words(mode));

/** Of a plan or a status. */
export const fleetLabel = ({ fleet, fleet_name: name }) => (name ? `${name} (${fleet})` : fleet);
