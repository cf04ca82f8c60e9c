//! An administrator's change to a render, in terms that can be typed.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::names::{ServicePort, last_resort_of};
use super::op::{Op, ServerRef};
use super::render::{
    Backend, File, Files, Mode, Render, SHARDS, Server, Shard, shard_of, shard_stem, shard_text,
};
use crate::base::ids::ServiceName;
use crate::base::proxy_text::{FileName, ROUTES_MAP, Token, map_entries};
use crate::base::text::Invalid;
use crate::invalid;
use crate::spec::route::Route;
use crate::spec::traffic::DEFAULT_WEIGHT;

/// What it does not name stays as it is, and `null` removes. A slip of the hand is an error, so
/// unknown fields are too.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RenderEdit {
    /// Each service's servers, by name. A service that the proxy lacks is added.
    pub servers: BTreeMap<ServiceName, BTreeMap<Token, Option<SocketAddr>>>,
    /// The service of each HTTP route, such as `shop.example.com/api`.
    pub routes: BTreeMap<String, Option<ServiceName>>,
}

pub struct Edited {
    pub render: Render,
    /// `None` if it takes a reload.
    pub ops: Option<Vec<Op>>,
}

impl RenderEdit {
    pub fn apply_to(&self, old: &Render) -> Result<Edited, Invalid> {
        let (mut files, mut shards) = (old.files().clone(), old.shards().clone());
        let mut ops = Some(Vec::new());
        for (service, servers) in &self.servers {
            let name = ServicePort::of(service).backend_name();
            let mut backend = match old.backend(name.as_str()) {
                Some(backend) => Backend::clone(backend),
                None => {
                    ops = None;
                    let profile = (old.core().plain_profile.clone())
                        .ok_or_else(|| invalid!("this render has no settings for a new service"))?;
                    Backend {
                        profile,
                        mode: Mode::Http,
                        snippet: None,
                        sticky: false,
                        servers: BTreeMap::new(),
                    }
                }
            };
            for (server, address) in servers {
                let at = ServerRef { backend: name.clone(), server: server.clone() };
                edit_server(&mut backend, at, *address, &mut ops)?;
                // It would go on leading to the address that the server had.
                let twin = last_resort_of(server)?;
                if backend.servers.get(&twin).is_some_and(|twin| Some(twin.address) != *address)
                    && !servers.contains_key(&twin)
                {
                    let at = ServerRef { backend: name.clone(), server: twin };
                    edit_server(&mut backend, at, None, &mut ops)?;
                }
            }
            let index = shard_of(name.as_str());
            Arc::make_mut(&mut shards[index]).insert(name, Arc::new(backend));
            write_shard(&mut files, index, &shards[index])?;
        }
        if !self.routes.is_empty() {
            let map: FileName = ROUTES_MAP.parse()?;
            let text = self.edit_routes(files.get(&map).map_or("", |file| file.text()), &shards)?;
            files.insert(map.clone(), File::new(text));
            if let Some(ops) = &mut ops {
                ops.push(Op::MapReplace { map });
            }
        }
        if let Some(ops) = &mut ops {
            ops.sort_by_key(Op::stage);
        }
        Ok(Edited { render: Render::new(files, old.core().clone(), shards), ops })
    }

    fn edit_routes(&self, text: &str, shards: &[Arc<Shard>; SHARDS]) -> Result<String, Invalid> {
        let mut entries: BTreeMap<_, _> =
            map_entries(text).map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
        for (route, service) in &self.routes {
            let claim = route.parse::<Route>()?.claim();
            let key = format!("{claim}/");
            let Some(service) = service else {
                entries.remove(&key).ok_or_else(|| invalid!("there is no route {claim}"))?;
                continue;
            };
            let name = ServicePort::of(service).backend_name();
            let backend = shards[shard_of(name.as_str())].get(&name);
            if backend.is_none_or(|backend| backend.mode != Mode::Http) {
                return Err(invalid!("the proxy has no HTTP service {service}; give it `servers`"));
            }
            // A route that is there already keeps its redirect and its stripped prefix.
            let rest = entries.get(&key).and_then(|value| value.find('|').map(|at| &value[at..]));
            let value = format!("{name}{}", rest.unwrap_or_default());
            entries.insert(key, value);
        }
        Ok(entries.iter().map(|(key, value)| format!("{key} {value}\n")).collect())
    }
}

fn edit_server(
    backend: &mut Backend,
    at: ServerRef,
    address: Option<SocketAddr>,
    ops: &mut Option<Vec<Op>>,
) -> Result<(), Invalid> {
    let op = match (backend.servers.get(&at.server), address) {
        (None, None) => return Err(invalid!("{} has no server {}", at.backend, at.server)),
        (_, Some(address)) if address.port() == 0 || address.ip().is_unspecified() => {
            return Err(invalid!("{address} is not a server's address"));
        }
        (Some(old), Some(address)) if old.address == address && old.enabled => return Ok(()),
        (Some(_), None) => {
            backend.servers.remove(&at.server);
            Some(Op::ServerDel { at })
        }
        (_, Some(address)) => {
            // Its siblings' options say how the service is checked, and whether it speaks TLS.
            let options = match backend.servers.values().find(|it| !it.is_last_resort()) {
                Some(sibling) => sibling.options.clone(),
                None => super::render::check_options(crate::base::units::Period::seconds(1))
                    .split(' ')
                    .map(str::parse)
                    .collect::<Result<_, _>>()?,
            };
            let id = Some(super::render::server_id(at.server.as_str(), None));
            let server = Server { id, address, weight: DEFAULT_WEIGHT, enabled: true, options };
            let replaced = backend.servers.insert(at.server.clone(), server.clone());
            replaced.is_none().then_some(Op::ServerAdd { at, server })
        }
    };
    match (ops.as_mut(), op) {
        (Some(ops), Some(op)) => ops.push(op),
        _ => *ops = None,
    }
    Ok(())
}

fn write_shard(files: &mut Files, index: usize, shard: &Shard) -> Result<(), Invalid> {
    let record = serde_json::to_string(shard).map_err(|error| invalid!("{error}"))?;
    for (extension, text) in [("cfg", shard_text(shard)), ("json", record)] {
        files.insert(format!("{}.{extension}", shard_stem(index)).parse()?, File::new(text));
    }
    Ok(())
}
