//! The main configuration file: everything but the backends of services.

use std::collections::BTreeSet;

use shared::base::digest::Digest;
use shared::haproxy::render::{Core, Mode, RenderFormat, lines};
use shared::haproxy::{ADMIN_SOCKET, HEALTH_STATE_FILE, METRICS_SOCKET};
use shared::spec::edge::ProxySpec;
use shared::spec::traffic::Snippet;

use super::contribution::TcpPort;
use super::local::{self, LocalService};
use super::profile::Profile;
use super::{Site, edge, forwarding, queue};

#[derive(Default)]
pub struct Writer {
    pub format: RenderFormat,
    pub queue: queue::QueueRules,
    pub core: Core,
    text: String,
}

impl Writer {
    pub fn section(&mut self, heading: &str, body: &str) {
        let name = heading.split(" from ").next().unwrap_or(heading);
        self.core.sections.push((name.to_owned(), Digest::of(format!("{heading}\n{body}"))));
        self.text.extend([heading, "\n", body, "\n"]);
    }

    /// Nothing, in a render of format 1.
    pub fn since_v2<'a>(&self, text: &'a str) -> &'a str {
        if self.format >= RenderFormat::V2 { text } else { "" }
    }

    /// Once connected, the backend's tunnel timeout takes the place of the client's.
    pub fn tcp_defaults(&self) -> &'static str {
        if self.format >= RenderFormat::V2 {
            queue::TCP_DEFAULTS
        } else {
            "  mode tcp\n  timeout client 60s\n"
        }
    }

    /// Nothing, if no worker can have forwarded yet.
    pub fn if_receiving<'a>(&self, text: &'a str) -> &'a str {
        if self.format >= RenderFormat::V1Receiving { text } else { "" }
    }

    fn profile(&mut self, profile: &Profile, snippet: Option<&Snippet>) {
        let (name, body) =
            (profile.name(), profile.body() + &lines(snippet.filter(|_| profile.is_http())));
        self.text.extend(["defaults ", name.as_str(), "\n", &body, "\n"]);
        self.core.profiles.insert(name, Digest::of(body));
    }
}

pub fn write(
    spec: &ProxySpec,
    format: RenderFormat,
    site: &Site,
    profiles: &BTreeSet<Profile>,
    tcp: &BTreeSet<TcpPort>,
    calls: &[(&LocalService, Mode)],
) -> (Core, String) {
    let mut out = Writer { format, queue: queue::QueueRules::beside(spec), ..Writer::default() };
    out.core.format = format.number();
    out.core.snippets = spec.snippets.clone();
    out.core.plain_profile = Some(Profile::plain(format).name());
    out.core.ordered_maps =
        spec.maps.iter().filter(|map| map.ordered).map(|map| map.file.clone()).collect();
    out.section("global", &global(&out, spec));
    if format >= RenderFormat::V2 {
        out.section("global", &out.queue.global(spec));
    }
    if !site.only_calls {
        edge::write(&mut out, spec, site, tcp);
    }
    local::write(&mut out, calls);
    if format >= RenderFormat::V2 {
        forwarding::write_backends(&mut out, !site.only_calls);
    }
    out.section("defaults edge-exporter", "  mode http\n  timeout client 30s\n  maxconn 8\n");
    out.section("frontend exporter from edge-exporter", &exporter());
    for profile in profiles {
        out.profile(profile, spec.snippets.defaults.as_ref());
    }
    (out.core, out.text)
}

/// `max-spread-checks` makes a new server's first check come at once; it gets traffic after that.
/// `stats timeout` outlasts the longest check of a render, during which the agent's session is idle.
/// The buffer holds 30 KiB of headers, with room for those that the rules add.
fn global(out: &Writer, spec: &ProxySpec) -> String {
    let [buffer, forwarding] =
        ["  tune.bufsize 32768\n", forwarding::GLOBAL].map(|it| out.since_v2(it));
    let snippet = lines(spec.snippets.global.as_ref());
    format!(
        "  stats socket unix@{ADMIN_SOCKET} mode 600 level admin
  stats timeout 5m
  server-state-file {HEALTH_STATE_FILE}
  max-spread-checks 2ms
  spread-checks 5
  fd-hard-limit 200000
  hard-stop-after 24h
  mworker-max-reloads 100
{buffer}{forwarding}{snippet}"
    )
}

/// On a socket that only the agent can open. Not every HAProxy is built with the exporter.
fn exporter() -> String {
    format!(
        "  bind unix@{METRICS_SOCKET} mode 600
.if feature(PROMEX)
  http-request use-service prometheus-exporter
.endif
"
    )
}
