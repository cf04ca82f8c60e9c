//! A small fleet that changes at random, and its render.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use kit::origin::Origin;
use kit::tls::TestCa;
use planner::proxy::render::{Contribution, Renderer, Site};
use rand::Rng;
use rand::rngs::SmallRng;
use shared::base::ids::{ReplicaId, Revision};
use shared::fleet_file::{self, NoAttachments};
use shared::haproxy::render::Render;
use shared::spec::edge::{OwnMap, ProxySpec};
use shared::spec::route::{HttpRoute, Prefix, Route, Tls};
use shared::spec::service::{RunSpec, ServiceSpec};
use shared::spec::settings::Listen;
use shared::spec::traffic::{BackendTls, Balance};
use state::records::{ProxyServer, ServerState, Settings};

pub const HOSTS: [&str; 4] = ["a.test", "b.test", "x.a.test", "*.a.test"];
pub const PATHS: [&str; 3] = ["", "/a", "/a/b"];
const SERVICES: usize = 4;

struct Service {
    spec: ServiceSpec,
    exists: bool,
    members: Vec<ProxyServer>,
    /// Its servers all answer alike, so that an answer does not depend on the balancing.
    origins: [Origin; 2],
}

pub struct Model {
    pub ca: Arc<TestCa>,
    /// Each trusts `ca`.
    bundles: [String; 2],
    services: Vec<Service>,
    routes: BTreeMap<(usize, usize), (usize, Prefix, Tls)>,
    certificates: BTreeMap<&'static [&'static str], String>,
    maps: [Vec<(String, String)>; 2],
    settings: Settings,
    renderer: Renderer,
}

impl Model {
    pub fn new(http: SocketAddr, https: SocketAddr) -> Self {
        let ca = TestCa::new();
        let service = |number: usize| {
            let health = if number.is_multiple_of(2) { "health = '/'" } else { "" };
            let text = format!(
                "[service.s{number}]\ncommand = ['x']\nroute = 'own{number}.test'\n{health}"
            );
            let file =
                fleet_file::read("model", text.as_bytes(), &Default::default(), &mut NoAttachments)
                    .unwrap();
            let origins = [(); 2].map(|()| {
                Origin::start(&format!("s{number}"), (number == 0).then(|| ca.server("inner.test")))
            });
            Service {
                spec: ServiceSpec::clone(&file.services[0]),
                exists: true,
                members: Vec::new(),
                origins,
            }
        };
        let mut proxy =
            ProxySpec { http: Listen(http), https: Some(Listen(https)), ..ProxySpec::default() };
        let rule = "http-after-response set-header x-mapped %[var(txn.path),map_reg(current/ordered.map)]/%[var(txn.path),map_beg(current/tree.map)]";
        proxy.snippets.frontend = Some(rule.parse().unwrap());
        Self {
            bundles: [ca.pem(), TestCa::new().pem() + &ca.pem()],
            services: (0..SERVICES).map(service).collect(),
            ca,
            routes: BTreeMap::new(),
            certificates: BTreeMap::new(),
            maps: Default::default(),
            settings: Settings { proxy: Arc::new(proxy), ..Settings::default() },
            renderer: Renderer::default(),
        }
    }

    pub fn change(&mut self, rng: &mut SmallRng) -> Arc<Render> {
        for _ in 0..rng.random_range(2..9) {
            match rng.random_range(0..100) {
                0..45 => self.change_server(rng),
                45..60 => self.change_route(rng),
                60..75 => self.change_certificate(rng),
                75..96 => self.change_map(rng),
                96..99 => self.services[rng.random_range(1..SERVICES)].exists ^= true,
                _ => {
                    let balances =
                        [Balance::RoundRobin, Balance::LeastConn, Balance::Source, Balance::Uri];
                    self.services[rng.random_range(0..SERVICES)].spec.traffic.tuning.balance =
                        balances[rng.random_range(0..4)];
                }
            }
        }
        self.render()
    }

    fn change_server(&mut self, rng: &mut SmallRng) {
        // The first, whose servers speak TLS, is picked more often.
        let number = rng.random_range(0..SERVICES + 2) % (SERVICES + 1) % SERVICES;
        let Service { spec, members, origins, .. } = &mut self.services[number];
        let (address, chosen) =
            (origins[rng.random_range(0..2)].address, rng.random_range(0..members.len().max(1)));
        match (rng.random_range(0..7), members.get_mut(chosen)) {
            (0, Some(member)) => member.weight = rng.random_range(0..3) * 100,
            (1, Some(member)) => member.address = address,
            (2 | 3, Some(member)) => {
                member.state = if member.state == ServerState::Enabled {
                    ServerState::Disabled
                } else {
                    ServerState::Enabled
                }
            }
            (4 | 5, Some(_)) => drop(members.remove(chosen)),
            _ => {
                let ca = Some(self.bundles[rng.random_range(0..2)].parse().unwrap());
                let tls = (number == 0)
                    .then(|| BackendTls { ca, name: Some("inner.test".parse().unwrap()) });
                spec.run = Arc::new(RunSpec { tls, ..RunSpec::clone(&spec.run) });
                members.push(ProxyServer::new(ReplicaId::from_bits(rng.random()), address, spec));
            }
        }
    }

    fn change_route(&mut self, rng: &mut SmallRng) {
        let key = (rng.random_range(0..HOSTS.len()), rng.random_range(0..PATHS.len()));
        let prefix = if rng.random() { Prefix::Kept } else { Prefix::Stripped };
        match rng.random_range(0..4) {
            0 => self.routes.remove(&key),
            tls => self.routes.insert(
                key,
                (
                    rng.random_range(0..SERVICES),
                    prefix,
                    if tls == 1 { Tls::Required } else { Tls::Off },
                ),
            ),
        };
    }

    fn change_certificate(&mut self, rng: &mut SmallRng) {
        let choices: [&[&str]; 4] =
            [&["a.test"], &["a.test", "b.test"], &["*.a.test"], &["x.a.test"]];
        let names = choices[rng.random_range(0..choices.len())];
        match rng.random_range(0..3) {
            0 => self.certificates.remove(names),
            _ => self.certificates.insert(names, self.ca.issue(names)),
        };
    }

    fn change_map(&mut self, rng: &mut SmallRng) {
        let entries = &mut self.maps[rng.random_range(0..2)];
        let key = ["/", "/a", "/a/b", "/a/x", "/x"][rng.random_range(0..5)].to_owned();
        let value = ["one", "two", "two words", "a;b\\c#d", "größe\u{a0}"][rng.random_range(0..5)]
            .to_owned();
        match entries.iter().position(|(known, _)| *known == key) {
            Some(at) if rng.random() => drop(entries.remove(at)),
            Some(at) => entries[at].1 = value,
            None => entries.insert(rng.random_range(0..=entries.len()), (key, value)),
        }
    }

    fn render(&mut self) -> Arc<Render> {
        let proxy = Arc::make_mut(&mut self.settings.proxy);
        proxy.certificates.clear();
        for pem in self.certificates.values() {
            let (certificate, pem) =
                transport::pki::site_certificate::read(pem.as_bytes(), pem.as_bytes()).unwrap();
            self.settings.keyring.insert(certificate.pem.digest, pem);
            proxy.certificates.push(certificate);
        }
        let own = |(name, entries): (&str, &Vec<(String, String)>)| {
            let text: String =
                entries.iter().map(|(key, value)| format!("{key} {value}\n")).collect();
            OwnMap {
                file: name.parse().unwrap(),
                text: text.parse().unwrap(),
                ordered: name == "ordered.map",
            }
        };
        proxy.maps = ["ordered.map", "tree.map"].into_iter().zip(&self.maps).map(own).collect();
        self.settings.proxy_revision = Revision(self.settings.proxy_revision.0 + 1);
        self.renderer.set_proxy(&self.settings);
        for (number, Service { spec, exists, members, .. }) in self.services.iter().enumerate() {
            let route =
                |(&(host, path), &(_, prefix, tls)): (&(usize, usize), &(usize, Prefix, Tls))| {
                    Route::Http(HttpRoute {
                        port: None,
                        host: HOSTS[host].parse().unwrap(),
                        path: PATHS[path].parse().unwrap(),
                        prefix,
                        tls,
                    })
                };
            let routes: Vec<_> =
                self.routes.iter().filter(|(_, (owner, ..))| *owner == number).map(route).collect();
            self.renderer.set_service(
                &spec.name,
                Contribution::new(spec, &routes, members).filter(|_| *exists),
            );
        }
        self.renderer.render(Site::default())
    }
}
