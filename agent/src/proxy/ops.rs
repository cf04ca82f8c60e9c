//! Turns ops into commands for the worker's socket.

use std::time::Instant;

use anyhow::Context;
use shared::base::proxy_text::{FileName, map_entries};
use shared::base::text::joined;
use shared::haproxy::op::{Op, ServerRef};
use shared::haproxy::render::{Render, Server};

use super::certificates;
use super::session::{Command, Session};
use super::survey::wanted_server;
use super::worker::{Drain, FIRST_CHECK_PATIENCE, Worker, set_state, withdraw};

/// Well within HAProxy's 16 KiB buffer, beyond which a payload is dropped whole.
const PAYLOAD_BYTES: usize = 8 << 10;

impl Worker {
    /// Stops after the first stage with a refusal, so that nothing is broken before it is made.
    pub async fn execute(
        &mut self,
        session: &mut Session,
        ops: &[Op],
        render: &Render,
    ) -> anyhow::Result<()> {
        for stage in ops.chunk_by(|a, b| a.stage() == b.stage()) {
            let mut commands = Vec::new();
            for op in stage {
                match op {
                    Op::MapReplace { map } => replace_map(session, map, render).await?,
                    Op::CertNew { file }
                    | Op::CertSet { file }
                    | Op::CaNew { file }
                    | Op::CaSet { file } => {
                        // Its store exists from here on, even if it stays empty.
                        self.inventory.insert(file.clone());
                        certificates::load(session, file, render).await?;
                    }
                    op => commands.extend(self.commands(op, render)),
                }
            }
            session.run(&commands).await?;
        }
        Ok(())
    }

    fn commands(&mut self, op: &Op, render: &Render) -> Vec<Command> {
        let says = |line: String, success| vec![Command { line, success }];
        match op {
            Op::BackendAdd { backend, profile, mode } => vec![
                Command::silent("experimental-mode on".into()),
                Command {
                    line: format!("add backend {backend} from {profile} mode {mode}"),
                    success: "New backend registered",
                },
            ],
            Op::BackendPublish { backend } => {
                self.doomed_backends.remove(backend);
                says(format!("publish backend {backend}"), "Backend published")
            }
            Op::BackendDel { backend } => {
                self.doomed_backends.insert(backend.clone());
                says(format!("unpublish backend {backend}"), "Backend unpublished")
            }
            Op::ServerAdd { at, server } => {
                // A server that is still being removed comes back as it is; the read-back mends the rest.
                let was_routed = self.still_routed.remove(at).is_some();
                let exists = self.draining.remove(at).is_some() || was_routed;
                let mut commands = match exists {
                    true => Vec::new(),
                    false => says(format!("add server {at} {server}"), "New server registered"),
                };
                if server.enabled && server.is_last_resort() {
                    commands.push(set_state(at, "ready"));
                } else if server.enabled && !was_routed {
                    let first_check = (Instant::now(), FIRST_CHECK_PATIENCE);
                    self.newly_added.extend((!exists).then(|| (at.clone(), first_check)));
                    commands.extend(self.enable(at));
                }
                commands
            }
            Op::ServerEnable { at }
                if wanted_server(render, at).is_some_and(Server::is_last_resort) =>
            {
                vec![set_state(at, "ready"), Command::silent(format!("set server {at} health up"))]
            }
            Op::ServerEnable { at } => self.enable(at),
            Op::ServerDisable { at } => {
                self.admitting.remove(at);
                vec![set_state(at, "maint")]
            }
            Op::ServerSetAddress { at, address } => says(
                format!("set server {at} addr {} port {}", address.ip(), address.port()),
                "chang",
            ),
            Op::ServerSetWeight { at, weight } => {
                says(format!("set server {at} weight {weight}"), "")
            }
            Op::ServerDel { at } => {
                if self.admitting.remove(at).is_none() && self.awaits_successor(at, render) {
                    self.still_routed.insert(at.clone(), Instant::now());
                    return Vec::new();
                }
                self.draining.insert(at.clone(), Drain::default());
                vec![withdraw(at)]
            }
            Op::MapAdd { map, key, value } => {
                says(format!("add map {} {key} {value}", map.path()), "")
            }
            Op::MapSet { map, key, value } => {
                says(format!("set map {} {key} {value}", map.path()), "")
            }
            Op::MapDel { map, key } => says(format!("del map {} {key}", map.path()), ""),
            Op::CrtListAdd { list, certificate, names } => says(
                format!(
                    "add ssl crt-list {} <<\n{} {}\n",
                    list.path(),
                    certificate.path(),
                    joined(names, " ")
                ),
                "Success!",
            ),
            Op::CrtListDel { list, certificate } => {
                says(format!("del ssl crt-list {} {}", list.path(), certificate.path()), "deleted")
            }
            Op::CertDel { file } => {
                self.inventory.remove(file);
                says(format!("del ssl cert {}", file.path()), "deleted")
            }
            // These take several exchanges, which `execute` makes itself.
            Op::MapReplace { .. }
            | Op::CertNew { .. }
            | Op::CertSet { .. }
            | Op::CaNew { .. }
            | Op::CaSet { .. } => Vec::new(),
        }
    }

    /// In `drain` a server is checked but gets no traffic. It leaves that state once a check passes.
    fn enable(&mut self, at: &ServerRef) -> Vec<Command> {
        self.await_check(at);
        vec![Command::silent(format!("enable health {at}")), set_state(at, "drain")]
    }
}

/// Fills a new version of the map, which no request sees until it is committed.
async fn replace_map(
    session: &mut Session,
    name: &FileName,
    render: &Render,
) -> anyhow::Result<()> {
    let (path, file) = (
        name.path(),
        render.files().get(name).with_context(|| format!("the render has no {name}"))?,
    );
    let prepared = session.ask(&format!("prepare map {path}")).await?;
    let version = prepared
        .strip_prefix("New version created: ")
        .and_then(|number| number.parse::<u64>().ok());
    let version =
        version.with_context(|| format!("HAProxy refused to prepare {name}: {prepared}"))?;
    let mut payloads = vec![String::new()];
    for (key, value) in map_entries(file.text()) {
        match payloads.last_mut() {
            Some(payload) if payload.len() < PAYLOAD_BYTES => {
                payload.extend([key, " ", value, "\n"])
            }
            _ => payloads.push(format!("{key} {value}\n")),
        }
    }
    let add =
        |payload: &String| Command::silent(format!("add map @{version} {path} <<\n{payload}"));
    session
        .run(&payloads.iter().filter(|payload| !payload.is_empty()).map(add).collect::<Vec<_>>())
        .await?;
    session.run(&[Command::silent(format!("commit map @{version} {path}"))]).await
}
