//! What HAProxy's socket can change of a server, and no op does: where it is checked, whether it
//! speaks TLS, its limit of connections, and its cookie.

use std::collections::BTreeSet;

use shared::base::proxy_text::Token;
use shared::haproxy::op::ServerRef;
use shared::haproxy::render::Render;

use super::session::Session;
use super::survey::{self, MAX_SINGLE_LISTINGS, StatsOf};

/// HAProxy 2.6 gives a server that is added at run time no cookie until it is told this.
pub fn cookie_commands(render: &Render, name: &Token) -> Vec<String> {
    let Some(backend) = render.backend(name.as_str()) else { return Vec::new() };
    let has_own_key = render.backend_has_word(backend, "dynamic-cookie-key");
    let key = (backend.sticky && !has_own_key)
        .then(|| format!("set dynamic-cookie-key backend {name} {name}"));
    let enable =
        (backend.sticky || has_own_key).then(|| format!("enable dynamic-cookie backend {name}"));
    key.into_iter().chain(enable).collect()
}

/// Reading them is dear, so a large render's backends take turns.
#[derive(Default)]
pub struct ServerSettings {
    next: usize,
}

impl ServerSettings {
    /// Puts the next few backends right, and returns the commands that it took.
    pub async fn restore(
        &mut self,
        session: &mut Session,
        render: &Render,
    ) -> anyhow::Result<Vec<String>> {
        let turn: Vec<_> = render.backends().skip(self.next).take(MAX_SINGLE_LISTINGS).collect();
        self.next = if turn.len() < MAX_SINGLE_LISTINGS { 0 } else { self.next + turn.len() };
        let cookies: Vec<_> =
            turn.iter().flat_map(|(name, _)| cookie_commands(render, name)).collect();
        session.ask_all(&cookies).await?;

        // What a snippet gives its servers is not known.
        let plain = turn.iter().filter(|(_, it)| !render.backend_has_word(it, "default-server"));
        let backends: BTreeSet<_> = plain.map(|(name, _)| *name).collect();
        let mut repairs = Vec::new();
        for (at, row) in survey::servers(session, Some(&backends)).await? {
            let Some(server) = survey::wanted_server(render, &at) else { continue };
            let (ip, port) = (server.address.ip(), server.address.port());
            if row.check_ip.is_some_and(|it| it != ip) {
                repairs.push(format!("set server {at} check-addr {ip}"));
            }
            let checked_at = if row.check_port == 0 { port } else { row.check_port };
            if checked_at != server.check_port().unwrap_or(port) {
                repairs.push(format!(
                    "set server {at} check-port {}",
                    server.check_port().unwrap_or(0)
                ));
            }
            if row.speaks_tls != server.has_option("ssl") {
                repairs.push(format!(
                    "set server {at} ssl {}",
                    if row.speaks_tls { "off" } else { "on" }
                ));
            }
        }
        let columns = ["pxname", "svname", "slim"];
        for [backend, server, limit] in
            survey::stats(session, Some(&backends), StatsOf::Servers, columns).await?
        {
            let (Ok(backend), Ok(server)) = (backend.parse(), server.parse()) else { continue };
            let at = ServerRef { backend, server };
            if limit.parse().is_ok_and(|it: u64| it > 0)
                && survey::wanted_server(render, &at).is_some()
            {
                repairs.push(format!("set maxconn server {at} 0"));
            }
        }
        session.ask_all(&repairs).await?;
        Ok(repairs)
    }
}
