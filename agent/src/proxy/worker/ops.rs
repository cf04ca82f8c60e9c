//! Turns ops into commands for the worker's socket.

use anyhow::Context;
use shared::base::proxy_text::{FileName, map_entries};
use shared::base::text::joined;
use shared::haproxy::op::Op;
use shared::haproxy::render::{Inventory, Render, Server};

use super::admissions::Admissions;
use super::removals::{RemovalProgress, Removals};
use super::servers::set_state;
use crate::proxy::session::{Session, SocketCommand};
use crate::proxy::survey::wanted_server;

/// Well within HAProxy's 16 KiB buffer, beyond which a payload is dropped whole.
const PAYLOAD_BYTES: usize = 8 << 10;

/// Also notes what the op sets going. The commands have yet to be sent.
pub fn commands(
    op: &Op,
    render: &Render,
    inventory: &mut Inventory,
    admissions: &mut Admissions,
    removals: &mut Removals,
) -> Vec<SocketCommand> {
    let says = |line: String, success| vec![SocketCommand { line, success }];
    match op {
        Op::BackendAdd { backend, profile, mode } => vec![
            SocketCommand::silent("experimental-mode on".into()),
            SocketCommand {
                line: format!("add backend {backend} from {profile} mode {mode}"),
                success: "New backend registered",
            },
        ],
        Op::BackendPublish { backend } => {
            removals.keep_backend(backend);
            says(format!("publish backend {backend}"), "Backend published")
        }
        Op::BackendDel { backend } => {
            removals.delete_backend_later(backend);
            says(format!("unpublish backend {backend}"), "Backend unpublished")
        }
        Op::ServerAdd { at, server } => {
            // A server that is still being removed comes back as it is; the read-back repairs the rest.
            let removal = removals.cancel(at);
            let mut commands = match removal {
                Some(_) => Vec::new(),
                None => says(format!("add server {at} {server}"), "New server registered"),
            };
            if server.enabled && server.is_last_resort() {
                commands.push(set_state(at, "ready"));
            } else if server.enabled && removal != Some(RemovalProgress::StillRouted) {
                if removal.is_none() {
                    admissions.expect_first_check(at);
                }
                commands.extend(admissions.enable(at));
            }
            commands
        }
        Op::ServerEnable { at }
            if wanted_server(render, at).is_some_and(Server::is_last_resort) =>
        {
            vec![
                set_state(at, "ready"),
                SocketCommand::silent(format!("set server {at} health up")),
            ]
        }
        Op::ServerEnable { at } => admissions.enable(at),
        Op::ServerDisable { at } => {
            admissions.cancel(at);
            vec![set_state(at, "maint")]
        }
        Op::ServerSetAddress { at, address } => {
            says(format!("set server {at} addr {} port {}", address.ip(), address.port()), "chang")
        }
        Op::ServerSetWeight { at, weight } => says(format!("set server {at} weight {weight}"), ""),
        Op::ServerDel { at } => {
            if !admissions.cancel(at) && admissions.awaits_successor(at, render) {
                removals.drain_later(at);
                return Vec::new();
            }
            vec![removals.drain(at)]
        }
        Op::MapAdd { map, key, value } => says(format!("add map {} {key} {value}", map.path()), ""),
        Op::MapSet { map, key, value } => says(format!("set map {} {key} {value}", map.path()), ""),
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
            inventory.remove(file);
            says(format!("del ssl cert {}", file.path()), "deleted")
        }
        // These take several exchanges, which `Worker::execute` makes itself.
        Op::MapReplace { .. }
        | Op::CertNew { .. }
        | Op::CertSet { .. }
        | Op::CaNew { .. }
        | Op::CaSet { .. } => Vec::new(),
    }
}

/// Fills a new version of the map, which no request sees until it is committed.
pub async fn replace_map(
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
    let add = |payload: &String| {
        SocketCommand::silent(format!("add map @{version} {path} <<\n{payload}"))
    };
    session
        .run(&payloads.iter().filter(|payload| !payload.is_empty()).map(add).collect::<Vec<_>>())
        .await?;
    session.run(&[SocketCommand::silent(format!("commit map @{version} {path}"))]).await
}
