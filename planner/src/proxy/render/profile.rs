//! Backend settings, as the named `defaults` sections that like backends share.

use std::collections::BTreeSet;

use shared::base::digest::Digest;
use shared::base::ids::ServiceName;
use shared::base::proxy_text::{CHECKS_MAP, CURRENT, Token};
use shared::base::units::Period;
use shared::haproxy::render::{Mode, RenderFormat};
use shared::spec::service::{Health, Probe, ServiceSpec, StatusRange};
use shared::spec::traffic::{Balance, Tuning};

use super::{backend_name, token};

const CHECK_TIMEOUT: Period = Period::seconds(5);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Profile {
    pub mode: Mode,
    tuning: Tuning,
    /// What an HTTP check expects; without it, a check only connects.
    status: Option<StatusRange>,
    check_timeout: Period,
    /// The service whose cookie it sets.
    sticky: Option<ServiceName>,
    format: RenderFormat,
}

impl Profile {
    /// Always loaded, so that HAProxy 3.4 can add an ordinary service at run time.
    pub fn standard(format: RenderFormat) -> BTreeSet<Self> {
        let format = if format < RenderFormat::V2 { RenderFormat::V1 } else { format };
        let profiles = [Balance::RoundRobin, Balance::LeastConn].map(|balance| {
            let tuning = Tuning { balance, ..Tuning::default() };
            [None, Some(StatusRange::SUCCESS)].map(|status| Self {
                mode: Mode::Http,
                tuning,
                status,
                check_timeout: CHECK_TIMEOUT,
                sticky: None,
                format,
            })
        });
        profiles.into_iter().flatten().collect()
    }

    /// One of the standard ones, whose check only connects.
    pub fn plain(format: RenderFormat) -> Self {
        let tuning = Tuning { balance: Balance::RoundRobin, ..Tuning::default() };
        Self {
            mode: Mode::Http,
            tuning,
            status: None,
            check_timeout: CHECK_TIMEOUT,
            sticky: None,
            format,
        }
    }

    /// A backend has one kind of check, so while its servers differ in theirs it only connects.
    pub fn new<'a>(
        mode: Mode,
        spec: &ServiceSpec,
        running: impl Iterator<Item = &'a Health>,
    ) -> Self {
        let (mut tuning, wanted) = (spec.traffic.tuning, &spec.run.health);
        if tuning.balance == Balance::Auto {
            // `leastconn` shuns a server that hangs, but ignores weights while servers are idle.
            tuning.balance =
                if spec.has_unequal_shares() { Balance::RoundRobin } else { Balance::LeastConn };
        }
        let status = |health: &Health| match health.probe {
            Probe::Http { status, .. } => Some(status),
            Probe::Implicit | Probe::Command { .. } | Probe::Image => None,
        };
        let mut profile = Self {
            mode,
            tuning,
            status: status(wanted),
            check_timeout: CHECK_TIMEOUT.max(wanted.timeout),
            sticky: spec.traffic.sticky.then(|| spec.name.clone()),
            format: RenderFormat::V2,
        };
        for health in running {
            profile.status = profile.status.filter(|agreed| status(health) == Some(*agreed));
            profile.check_timeout = profile.check_timeout.max(health.timeout);
        }
        if profile.status.is_none() {
            profile.check_timeout = CHECK_TIMEOUT;
        }
        profile
    }

    /// `balance` is the service's own.
    #[must_use]
    pub fn in_v1(&self, balance: Balance) -> Self {
        let balance = if balance == Balance::Auto { Balance::RoundRobin } else { balance };
        Self {
            tuning: Tuning { balance, ..self.tuning },
            sticky: None,
            format: RenderFormat::V1,
            ..*self
        }
    }

    /// A check that only connects fails only for a server that could take no request anyway.
    pub fn has_last_resorts(&self) -> bool {
        self.status.is_some() && self.format >= RenderFormat::V2
    }

    /// From 3.2 on, `leastconn` overlooks idle backup servers once the last busy active one is
    /// down, and requests wait for nothing. The least busy of many random picks does its work there.
    pub fn draws_lots(&self) -> bool {
        self.has_last_resorts() && self.tuning.balance == Balance::LeastConn
    }

    pub fn is_http(&self) -> bool {
        self.mode == Mode::Http
    }

    pub fn name(&self) -> Token {
        token(format!("profile-{}", Digest::of(self.body()).short()))
    }

    pub fn body(&self) -> String {
        let Tuning { balance, connect_timeout, response_timeout, tunnel_timeout, retry_count } =
            self.tuning;
        let [connect, response, tunnel, check] =
            [connect_timeout, response_timeout, tunnel_timeout, self.check_timeout]
                .map(Period::as_millis);
        let mut body = format!(
            "  mode {mode}
  balance {balance}
  load-server-state-from-file global
  timeout connect {connect}ms
  timeout queue 30s
  timeout server {response}ms
  timeout tunnel {tunnel}ms
  timeout check {check}ms
  retries {retry_count}
  option redispatch 1
",
            mode = self.mode,
        );
        if matches!(balance, Balance::Source | Balance::Uri) {
            // HAProxy's other way of hashing takes no servers at run time.
            body.push_str("  hash-type consistent\n");
        }
        if self.is_http() {
            body.push_str(
                "  retry-on conn-failure empty-response junk-response
  http-request disable-l7-retry unless { method GET HEAD OPTIONS PUT DELETE }
",
            );
        }
        if self.has_last_resorts() {
            body.push_str("  option allbackups\n");
        }
        if self.draws_lots() {
            body.push_str(".if version_atleast(3.2)\n  balance random(16)\n.endif\n");
        }
        if let Some(service) = &self.sticky {
            // Services can share a host, so each has a cookie of its own.
            body.push_str(&format!(
r#"  cookie tidewall-{service} insert indirect nocache httponly dynamic attr SameSite=Lax
  dynamic-cookie-key {}
  http-after-response replace-header set-cookie ^(tidewall-{service}=.*) "\1; Secure" if {{ ssl_fc }}
"#, backend_name(service)));
        }
        if let Some(status) = self.status {
            // Path and host come from a map, so changing them needs no reload and no flag day.
            body.push_str(&format!(
                "  option httpchk
  http-check set-var(check.target) be_name,map_str({CURRENT}/{CHECKS_MAP})
  http-check set-var(check.target) srv_name,map_str({CURRENT}/{CHECKS_MAP})
  http-check connect default linger
  http-check send meth GET ver HTTP/1.1 uri-lf '%[var(check.target),regsub(\"^[^/]*\",\"\")]' \
hdr host %[var(check.target),field(1,/),field(2,:,0)] \
hdr x-forwarded-proto %[var(check.target),field(1,:)]
  http-check expect status {status}
"
            ));
        }
        body
    }
}
