//! Writes HAProxy's files and records their structure. Unchanged parts are shared between renders.

mod automatic;
mod canary;
mod certificates;
mod contribution;
mod core;
mod edge;
mod forwarding;
mod further;
mod local;
mod map_part;
mod profile;
mod queue;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use contribution::BackendNeeds;
pub use contribution::{Contribution, backend_name};
pub(crate) use forwarding::forwards_connections;
pub use local::LocalService;
use map_part::MapPart;
use profile::Profile;
use shared::base::ids::ServiceName;
use shared::base::proxy_text::{CHECKS_MAP, EDGE_MAP, FileName, QUEUE_MAP, ROUTES_MAP, Token};
use shared::haproxy::queue::{QueueOrder, queue_map};
use shared::haproxy::render::{
    CORE_STEM, File, Files, Render, RenderFormat, SHARDS, Shard, edge_map, shard_of, shard_stem,
    shard_text,
};
use shared::spec::settings::ListenOverride;
use shared::wire::node::NodeRole;
use state::fleet::Fleet;
use state::records::{AcmeHosts, Duty, Node, Settings};

const MAX_CACHED_RENDERS: usize = 1024;

/// What makes one proxy's render differ from another's.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    pub listen: ListenOverride,
    pub out_of_service: bool,
    pub has_ipv6: bool,
    /// It is no edge.
    pub only_calls: bool,
    /// In order of service.
    pub calls: Vec<LocalService>,
}

impl Site {
    pub fn of(fleet: &Fleet, node: &Node) -> Self {
        let calls = fleet.local_ports_on(node.id).flat_map(|port| LocalService::all_of(port, node));
        Self {
            listen: node.host.listen,
            out_of_service: node.duty == Duty::OutOfService,
            has_ipv6: node.has_ipv6 && node.host.listen.loopback_offset.is_none(),
            only_calls: !node.has_role(NodeRole::Edge),
            calls: calls.collect(),
        }
    }
}

/// Only for text built from checked values.
fn token(text: impl AsRef<str>) -> Token {
    text.as_ref().parse().expect("built from checked values")
}

pub(crate) fn file_name(text: impl AsRef<str>) -> FileName {
    text.as_ref().parse().expect("built from checked values")
}

pub(crate) fn record_file(record: &impl serde::Serialize) -> File {
    File::new(serde_json::to_string(record).expect("our types have string keys"))
}

#[derive(Debug, Clone)]
struct WrittenShard {
    shard: Arc<Shard>,
    needs: BackendNeeds,
}

#[derive(Debug, Clone, Default)]
struct ShardPart {
    services: Arc<BTreeMap<Token, Arc<Contribution>>>,
    written: Option<WrittenShard>,
}

impl ShardPart {
    fn written(&mut self, index: usize, format: RenderFormat, is_sketch: bool) -> &WrittenShard {
        self.written.get_or_insert_with(|| {
            let parts: Vec<_> =
                self.services.iter().map(|(name, part)| (name, part.in_format(format))).collect();
            let backends =
                parts.iter().map(|(name, part)| (Token::clone(name), part.backend.clone()));
            let shard: Arc<Shard> = Arc::new(backends.collect());
            let mut needs = BackendNeeds::default();
            for (_, part) in &parts {
                needs.include(&part.needs);
            }
            let files = &mut needs.files;
            if !shard.is_empty() {
                let stem = shard_stem(index);
                let (text, record) = if is_sketch {
                    (File::new(""), File::new(""))
                } else {
                    (File::new(shard_text(&shard)), record_file(&shard))
                };
                files.insert(file_name(format!("{stem}.cfg")), text);
                files.insert(file_name(format!("{stem}.json")), record);
            }
            WrittenShard { shard, needs }
        })
    }
}

/// Cheap to clone, so that a plan can try a change on a copy.
#[derive(Debug, Clone, Default)]
pub struct Renderer {
    settings: Arc<Settings>,
    automatic: automatic::Automatic,
    /// The files that follow from `settings` and `automatic`.
    table_files: Option<Arc<Files>>,
    shards: [ShardPart; SHARDS],
    routes: MapPart,
    checks: MapPart,
    /// The services that have local ports, as a proxy without their routes serves them.
    called: Arc<BTreeMap<ServiceName, Contribution>>,
    queues: Arc<BTreeMap<ServiceName, QueueOrder>>,
    renders: BTreeMap<Site, Arc<Render>>,
    is_sketch: bool,
}

impl Renderer {
    /// A copy that neither writes the backends that change from now on, nor hashes their maps. Its
    /// renders can be compared with real ones, for far less work, and are good for nothing else.
    pub fn sketch(&self) -> Self {
        Self { is_sketch: true, ..self.clone() }
    }

    pub fn format(&self) -> RenderFormat {
        self.settings.render_format
    }

    /// With the same `[proxy]` table.
    pub fn without_services(&self) -> Self {
        Self {
            settings: self.settings.clone(),
            automatic: self.automatic.clone(),
            called: self.called.clone(),
            table_files: self.table_files.clone(),
            ..Self::default()
        }
    }

    /// Returns whether that changed anything.
    pub fn set_proxy(&mut self, settings: &Settings) -> bool {
        let old = &self.settings;
        let has_new_format = old.render_format != settings.render_format;
        let changed = has_new_format
            || (old.proxy_revision, &old.proxy, &old.outgoing_certificates)
                != (settings.proxy_revision, &settings.proxy, &settings.outgoing_certificates);
        if has_new_format {
            for shard in &mut self.shards {
                shard.written = None;
            }
        }
        if changed {
            (self.settings, self.table_files) = (Arc::new(settings.clone()), None);
            self.renders.clear();
        }
        changed
    }

    /// Returns whether that changed anything.
    pub fn set_automatic(&mut self, hosts: &AcmeHosts) -> bool {
        let changed = self.automatic.follow(hosts);
        if changed {
            self.table_files = None;
            self.renders.clear();
        }
        changed
    }

    /// Returns whether that changed anything.
    pub fn set_service(&mut self, service: &ServiceName, new: Option<Contribution>) -> bool {
        let known = self.backend(service).into_iter().flat_map(|it| it.further.keys());
        let mut further: BTreeMap<_, _> = known.map(|name| (name.clone(), None)).collect();
        further.extend(
            new.iter().flat_map(|it| it.further.clone()).map(|(name, it)| (name, Some(it))),
        );
        // The main one has them all, so it has changed if any of them has.
        for (name, part) in further {
            self.set_backend(name, part);
        }
        self.set_backend(backend_name(service), new)
    }

    fn set_backend(&mut self, name: Token, new: Option<Contribution>) -> bool {
        let part = &mut self.shards[shard_of(name.as_str())];
        let old = part.services.get(&name).cloned();
        let (old, borrowed) = (old.as_deref(), new.as_ref());
        if old == borrowed {
            return false;
        }
        self.routes
            .swap(old.map_or(&[], |old| &old.routes), borrowed.map_or(&[], |new| &new.routes));
        self.checks
            .swap(old.map_or(&[], |old| &old.checks), borrowed.map_or(&[], |new| &new.checks));
        if old.map(Contribution::in_shard) != borrowed.map(Contribution::in_shard) {
            part.written = None;
        }
        let services = Arc::make_mut(&mut part.services);
        match new {
            Some(mut new) => {
                if let Some(other) = services.values().next() {
                    new.share_options_with(other);
                }
                services.insert(name, Arc::new(new))
            }
            None => services.remove(&name),
        };
        self.renders.clear();
        true
    }

    /// Returns whether that changed anything.
    pub fn set_called(&mut self, service: &ServiceName, new: Option<Contribution>) -> bool {
        if self.called.get(service) == new.as_ref() {
            return false;
        }
        let called = Arc::make_mut(&mut self.called);
        match new {
            Some(new) => called.insert(service.clone(), new),
            None => called.remove(service),
        };
        self.renders.retain(|site, _| site.calls.iter().all(|call| call.service != *service));
        true
    }

    pub fn without_queues(&self) -> Cow<'_, Self> {
        if self.queues.is_empty() {
            return Cow::Borrowed(self);
        }
        Cow::Owned(Self { queues: Arc::default(), renders: BTreeMap::new(), ..self.clone() })
    }

    /// Returns whether that changed anything.
    pub fn set_queue(&mut self, service: &ServiceName, order: QueueOrder) -> bool {
        if self.queues.get(service).copied().unwrap_or_default() == order {
            return false;
        }
        let queues = Arc::make_mut(&mut self.queues);
        if order == QueueOrder::default() {
            queues.remove(service);
        } else {
            queues.insert(service.clone(), order);
        }
        self.renders.clear();
        true
    }

    fn backend(&self, service: &ServiceName) -> Option<&Contribution> {
        self.backend_named(&backend_name(service))
    }

    fn backend_named(&self, name: &Token) -> Option<&Contribution> {
        self.shards[shard_of(name.as_str())].services.get(name).map(|part| &**part)
    }

    pub fn render(&mut self, site: Site) -> Arc<Render> {
        if let Some(render) = self.renders.get(&site) {
            return render.clone();
        }
        let render = match (site.only_calls, site.calls.is_empty()) {
            (false, true) => self.write(&site),
            (false, false) => {
                self.with_calls(Self { renders: BTreeMap::new(), ..self.clone() }, &site)
            }
            // Nothing of `[proxy]` goes to it: no snippet, map or key.
            (true, _) => {
                let settings =
                    Arc::new(Settings { render_format: self.format(), ..Settings::default() });
                self.with_calls(
                    Self {
                        settings,
                        queues: self.queues.clone(),
                        is_sketch: self.is_sketch,
                        ..Self::default()
                    },
                    &site,
                )
            }
        };
        // Sites that have gone would otherwise stay for as long as nothing else changes.
        if self.renders.len() >= MAX_CACHED_RENDERS {
            self.renders.clear();
        }
        self.renders.insert(site, render.clone());
        render
    }

    /// On an edge, calls share the backend that the service's routes have.
    fn with_calls(&self, mut base: Self, site: &Site) -> Arc<Render> {
        for LocalService { service, .. } in &site.calls {
            if base.backend(service).is_none() {
                base.set_service(service, self.called.get(service).cloned());
            }
        }
        base.write(site)
    }

    fn write(&mut self, site: &Site) -> Arc<Render> {
        let calls = site.calls.iter().filter_map(|call| {
            Some((call, self.backend_named(&call.backend_name())?.backend.mode))
        });
        let calls: Vec<_> = calls.collect();
        let format = self.format();
        let Settings { proxy, outgoing_certificates, keyring, .. } = &*self.settings;
        let table_files = self.table_files.get_or_insert_with(|| {
            Arc::new(certificates::files(proxy, outgoing_certificates, keyring, &self.automatic))
        });
        let mut needs = BackendNeeds {
            profiles: Profile::standard(format),
            files: Files::clone(table_files),
            ..BackendNeeds::default()
        };
        let shards = std::array::from_fn(|index| {
            let written = self.shards[index].written(index, format, self.is_sketch);
            needs.include(&written.needs);
            written.shard.clone()
        });
        let BackendNeeds { profiles, tcp, mut files } = needs;
        let (core, text) = core::write(proxy, format, site, &profiles, &tcp, &calls);
        let map_file = if self.is_sketch { MapPart::sketch } else { MapPart::file };
        files.extend([
            (file_name(format!("{CORE_STEM}.cfg")), File::new(text)),
            (file_name(format!("{CORE_STEM}.json")), record_file(&core)),
            (file_name(EDGE_MAP), edge_map(site.out_of_service.then_some(proxy.drain_quiet))),
            (file_name(ROUTES_MAP), map_file(&mut self.routes)),
            (file_name(CHECKS_MAP), map_file(&mut self.checks)),
        ]);
        if format >= RenderFormat::V2 {
            let served = self.queues.iter().filter_map(|(name, order)| {
                let backends =
                    self.backend(name)?.further.keys().cloned().chain([backend_name(name)]);
                Some(backends.map(|backend| (backend, *order)))
            });
            let map = queue_map(served.flatten());
            files.insert(file_name(QUEUE_MAP), map);
            files.insert(file_name(queue::SCRIPT_FILE), queue::SCRIPT.clone());
        }
        Arc::new(Render::new(files, Arc::new(core), shards))
    }
}
