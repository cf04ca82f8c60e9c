// What each proxy has acknowledged, and how it got there.

import { url } from "./api.js";
import { h } from "./dom.js";
import { counted, listed, number, sentence, short } from "./format.js";
import { badge, card, empty, facts, notice, reasons, select, table } from "./parts.js";
import { isAdmin, remember, state } from "./store.js";
import { answered, heading, missing, planLink } from "./widgets.js";

export function proxyState(proxy) {
  if (!proxy.in_sync) return proxy.reload_pending ? "reload_due" : "behind";
  return proxy.in_service ? "in_sync" : "out_of_service";
}

const find = (name) => state.status?.proxies.find((proxy) => proxy.name === name);

// The query makes a new render a new question.
const configPath = (name) => url`/v1/proxies/${name}/config?render=${find(name)?.render}`;

const digest = (id) => id && h("code", { title: id }, short(id));

function baseline(proxy) {
  const hasOnlyStarted = proxy.reloads === 0 && proxy.verdict === "reload";
  const { drift_count: drifts, last_drift: drift } = proxy;
  return [
    facts({
      HAProxy: proxy.haproxy_version?.split("-")[0],
      "Listens on": h("code", proxy.listeners.join(" ")),
      "Applied render": digest(proxy.render),
      "Worker holds": digest(proxy.worker_render),
      "Started from": digest(proxy.running_render),
      Reloads: number(proxy.reloads),
      "Last apply": proxy.verdict && badge(hasOnlyStarted ? "start" : proxy.verdict),
      "Master PID": proxy.master_pid,
      "Worker PID": proxy.worker_pid,
      "Old workers": proxy.old_worker_pids.join(", "),
    }),
    h(
      "div.stack.padded.below",
      !hasOnlyStarted && reasons(proxy),
      proxy.problem && notice("bad", sentence(proxy.problem)),
      drifts > 0 &&
        notice("warn", `Drift repaired ${counted(drifts, "time")}; last, ${drift.join("; ")}`),
    ),
  ];
}

function certificateTable(certificates) {
  const day = (at) => at && h("time", { datetime: at, title: at }, at.slice(0, 10));
  const cells = ({ hosts, source, state: validity, expires_at, renews_at, problem, wait }) => [
    listed(hosts),
    badge(validity),
    source,
    day(expires_at),
    day(renews_at),
    h("div.remark", problem ?? (wait && `Waiting for ${wait}`)),
  ];
  return table(["Hosts", "State", "Source", "Expires", "Renews", "Trouble"], certificates, cells);
}

function all() {
  const { proxies, certificates } = state.status;
  const link = ({ name }) => h("a", { href: url`#/proxies/${name}` }, name);
  return [
    heading("Proxies"),
    proxies.length === 0 && empty("No node has the edge role."),
    proxies.map((proxy) => card(link(proxy), badge(proxyState(proxy)), baseline(proxy))),
    certificates.length > 0 && card("Certificates", null, certificateTable(certificates)),
  ];
}

function configuration(render) {
  const files = render.files.filter((file) => !file.name.endsWith(".json"));
  const open = files.find((file) => file.name === state.page.file) ?? files[0];
  const onchange = (event) => remember({ file: event.target.value });
  const choice = select(
    { "aria-label": "File", onchange },
    files.map((file) => file.name),
    open?.name,
  );
  const text = open?.text ?? "# Not shown, because it holds a private key.";
  return card("Configuration", choice, h("pre.code", { tabindex: 0 }, text));
}

function one({ name }) {
  const proxy = find(name);
  if (!proxy) return missing(`proxy ${name}`);
  const [label, mode] = proxy.in_service
    ? ["Take out of service…", "drain_proxy"]
    : ["Return to service…", "return_proxy"];
  return [
    heading(name, badge(proxyState(proxy)), isAdmin() && planLink(label, { mode, proxy: name })),
    card("Baseline", null, baseline(proxy)),
    isAdmin() && answered(configPath(name), configuration),
  ];
}

export const proxies = { view: all };
export const proxy = {
  view: one,
  needs: ({ name }) => ({ once: isAdmin() && find(name) ? [configPath(name)] : [] }),
};
