//! Which ports a service listens on. Compose never has to know, so this weighs what signs there are.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use shared::fleet_file::FileError;
use shared::spec::port::MAX_PORTS;
use toml::Value;

use super::addresses::{bound, hinted, probed};
use super::calls::{Calls, FoundIn, mounted_paths};
use super::draft::{self, NoteKind, TableDraft, key, table};
use super::image::HealthCheck;
use super::known::Kind;
use super::scan;
use super::service::Service;
use crate::import::load::forms::{PortMapping, Transport};
use crate::import::load::node::Node;

/// Where HTTP is usually spoken.
const WEB_PORTS: [u16; 12] = [80, 3000, 3001, 4000, 4200, 5000, 5173, 8000, 8080, 8081, 8888, 9000];

/// A sign that a port is listened on, from the weakest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Sign {
    /// By an address in source code, or by a URL without a port.
    Mentioned,
    /// The image's `EXPOSE`.
    Declared,
    Exposed,
    /// By a variable, a flag or a mounted file, which a worker may share.
    Hinted,
    /// That of a well-known image.
    Usual,
    /// By its health check.
    Probed,
    Published,
    /// By an address in another's settings.
    Called,
    /// By its command.
    Bound,
    /// Its `PORT`, which Tidewall sets to the main port.
    OwnVariable,
    /// Traefik was told to call it.
    Labelled,
}

/// How much shows that others call a service.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Demand {
    None,
    /// By `depends_on` or a bare name in source code, as a worker may be too.
    Awaited,
    Mentioned,
    Addressed,
}

pub struct Publication {
    pub outer: Option<u16>,
    pub address: Option<IpAddr>,
    pub from: Node,
}

pub struct Port {
    pub number: u16,
    transport: Transport,
    pub publications: Vec<Publication>,
    given_name: Option<String>,
    signs: BTreeSet<Sign>,
    /// Something has been seen to speak HTTP to it.
    is_http: bool,
    is_optional: bool,
    /// Its published form is better a host's route than a TCP one.
    pub is_web: bool,
    pub name: String,
}

#[derive(Default)]
pub struct Ports {
    /// The main one first.
    all: Vec<Port>,
    /// Others call it, but nothing says where.
    is_left_to_image: bool,
    /// One that it may listen on, though it is taken for a worker.
    doubtful: Option<u16>,
    is_store: bool,
}

impl Port {
    fn has(&self, signs: &[Sign]) -> bool {
        signs.iter().any(|sign| self.signs.contains(sign))
    }

    fn is_tcp(&self) -> bool {
        self.transport == Transport::Tcp
    }

    /// A second sign makes a health check's port, and `PORT`, all but certain.
    fn weight(&self) -> u32 {
        let is_confirmed = self.signs.len() > 1;
        let weight = |sign: &Sign| match sign {
            Sign::Mentioned | Sign::Declared => 1,
            Sign::Exposed => 2,
            Sign::OwnVariable if is_confirmed => 40,
            Sign::Probed if is_confirmed => 12,
            Sign::Hinted | Sign::Usual | Sign::Probed => 3,
            Sign::Published | Sign::OwnVariable => 4,
            Sign::Called => 5,
            Sign::Bound => 6,
            Sign::Labelled => 20,
        };
        self.signs.iter().map(weight).sum()
    }
}

impl Ports {
    fn add(&mut self, number: u16, transport: Transport, sign: Sign) -> &mut Port {
        let known = self.all.iter().position(|it| (it.number, it.transport) == (number, transport));
        let place = known.unwrap_or_else(|| {
            self.all.push(Port {
                number,
                transport,
                publications: Vec::new(),
                given_name: None,
                signs: BTreeSet::new(),
                is_http: false,
                is_optional: false,
                is_web: false,
                name: String::new(),
            });
            self.all.len() - 1
        });
        self.all[place].signs.insert(sign);
        &mut self.all[place]
    }

    fn add_all(&mut self, numbers: impl IntoIterator<Item = u16>, sign: Sign) {
        for number in numbers.into_iter().filter(|it| *it > 0).take(MAX_PORTS) {
            self.add(number, Transport::Tcp, sign);
        }
    }

    fn add_listed(&mut self, service: &Node, draft: &mut TableDraft) -> Result<(), FileError> {
        for (list, sign) in [("ports", Sign::Published), ("expose", Sign::Exposed)] {
            for from in service.items_at(list) {
                let PortMapping { inner, transport, outer, address } = PortMapping::read(from)?;
                let (first, last) = (*inner.start(), *inner.end());
                if self.all.len() + inner.len() > MAX_PORTS {
                    let message =
                        format!("ports {first} to {last}: a service has up to {MAX_PORTS}");
                    draft.note(NoteKind::Dropped, from, message);
                    continue;
                }
                for number in inner {
                    let port = self.add(number, transport, sign);
                    port.given_name = from.text_at("name")?.or(port.given_name.take());
                    port.is_http |= from.text_at("app_protocol")?.is_some_and(|it| it == "http");
                    let outer = outer.and_then(|outer| outer.checked_add(number - first));
                    let publication = Publication { outer, address, from: from.clone() };
                    port.publications.extend((sign == Sign::Published).then_some(publication));
                }
            }
        }
        Ok(())
    }

    /// What the service itself shows, beside its lists of ports.
    fn add_own(&mut self, service: &Service, own_names: &[String], root: &Node) {
        let Service { image, program, environment, .. } = service;
        let check = match (program.check_words(), &image.health_check) {
            ([], HealthCheck::Command(check))
                if program.has_image_check() && service.runs_image_program() =>
            {
                check.clone()
            }
            (words, _) => words.join(" "),
        };
        for address in probed(&check, own_names).into_iter().take(MAX_PORTS) {
            let Some(number) = address.port_or_usual() else { continue };
            self.add(number, Transport::Tcp, Sign::Probed).is_http |=
                address.scheme.as_deref() == Some("http");
        }
        let command = program.words().join(" ");
        self.add_all(bound(&command), Sign::Bound);
        self.add_all(hinted(&command), Sign::Hinted);
        if service.runs_image_program() {
            let command = image.command.join(" ");
            self.add_all([bound(&command), hinted(&command)].concat(), Sign::Hinted);
        }
        if service.kind() != Some(Kind::Store) {
            self.add_all(environment.port("PORT"), Sign::OwnVariable);
            self.add_all(environment.values().flat_map(|(_, value)| bound(value)), Sign::Hinted);
        }
        if let Some(known) = image.known.filter(|_| service.runs_base_program()) {
            let settings =
                mounted_paths(service, root).into_iter().filter(|_| known.kind == Kind::Web);
            let texts = settings.flat_map(|path| scan::texts(&path, &[]).collect::<Vec<_>>());
            self.add_all(texts.flat_map(|text| hinted(&text)), Sign::Hinted);
            self.add_all(known.ports.iter().take(1).copied(), Sign::Usual);
            self.add_all(known.ports.iter().skip(1).copied(), Sign::Declared);
        }
        let exposed = image.exposed.iter().filter(|it| it.transport == Transport::Tcp);
        self.add_all(exposed.flat_map(|it| it.inner.clone()), Sign::Declared);
    }

    /// `labelled` are the ports that Traefik called, with `None` for one that it was left to find.
    pub fn of(
        (index, service): (usize, &Service),
        calls: &Calls,
        labelled: &[Option<u16>],
        root: &Node,
        draft: &mut TableDraft,
    ) -> Result<Self, FileError> {
        let mut ports = Self { is_store: service.kind() == Some(Kind::Store), ..Self::default() };
        if service.is_job {
            return Ok(ports);
        }
        ports.add_all(labelled.iter().flatten().copied(), Sign::Labelled);
        ports.add_listed(service.node, draft)?;
        ports.add_own(service, &calls.names_of(index), root);
        for call in calls.to(index) {
            let Some(number) = call.address.port_or_usual() else { continue };
            let is_plain = call.found_in == FoundIn::Settings && call.address.port.is_some();
            if ports.all.len() < 4 * MAX_PORTS {
                let port = ports.add(
                    number,
                    Transport::Tcp,
                    if is_plain { Sign::Called } else { Sign::Mentioned },
                );
                // gRPC has such URLs too, but on other ports.
                port.is_http |=
                    call.address.scheme.as_deref() == Some("http") && WEB_PORTS.contains(&number);
            }
        }
        let is_addressed =
            calls.to(index).any(|it| it.found_in == FoundIn::Settings) || !labelled.is_empty();
        let demand = match calls.to(index).next() {
            _ if is_addressed => Demand::Addressed,
            Some(_) if calls.to(index).any(|it| it.address.port_or_usual().is_some()) => {
                Demand::Mentioned
            }
            Some(_) => Demand::Awaited,
            None if calls.is_awaited(index) => Demand::Awaited,
            None => Demand::None,
        };
        ports.weigh(service, demand);
        ports.name(service);
        Ok(ports)
    }

    /// A replica is never ready if nothing listens on its main port, so that one has to be certain.
    fn weigh(&mut self, service: &Service, demand: Demand) {
        use Sign::*;
        let (runs_own, is_wanted) = (service.runs_image_program(), demand > Demand::None);
        // Where a UDP port is called, its number says nothing of TCP.
        let udp: Vec<_> = self.all.iter().filter(|it| !it.is_tcp()).map(|it| it.number).collect();
        let is_only_called = |port: &Port| port.signs.is_subset(&[Called, Mentioned].into());
        self.all.retain(|it| !(udp.contains(&it.number) && is_only_called(it)));
        self.all.sort_by_key(|it| (!it.is_tcp(), std::cmp::Reverse(it.weight())));

        let is_stated = |port: &Port| port.has(&[Labelled, Bound, Called, Published, Probed]);
        let is_certain = |port: &Port| {
            is_stated(port)
                || demand >= Demand::Mentioned
                || (runs_own && (is_wanted || port.has(&[Usual, Exposed])))
                || (is_wanted && port.has(&[Exposed, Hinted]))
        };
        let Some(main) = self.all.iter().position(|it| it.is_tcp() && is_certain(it)) else {
            self.doubtful = self.all.iter().find(|it| it.is_tcp() && is_wanted).map(|it| it.number);
            self.all.retain(|it| !it.is_tcp());
            let is_unread = service.image.build().is_none()
                && service.image.health_check == HealthCheck::Unknown;
            let may_serve = demand == Demand::Addressed || (is_wanted && runs_own && is_unread);
            self.is_left_to_image = self.all.is_empty() && may_serve;
            return;
        };
        self.all[..=main].rotate_right(1);
        let mut further = self.all.split_off(1);
        // Whoever calls it may know of a port that only its image names.
        further.retain(|it| is_wanted || is_stated(it) || it.has(&[Exposed]));
        further.sort_by_key(|it| !it.has(&[Published]));
        for mut port in further.into_iter().take(MAX_PORTS - 1) {
            let is_shown =
                port.has(&[Labelled]) || (port.signs.len() > 1 && port.has(&[Bound, Probed]));
            port.is_optional = port.is_tcp() && !is_shown;
            self.all.push(port);
        }
    }

    fn name(&mut self, service: &Service) {
        let known = service.image.known.filter(|_| service.runs_base_program());
        let udp: Vec<_> = self.all.iter().filter(|it| !it.is_tcp()).map(|it| it.number).collect();
        let mut taken = BTreeSet::new();
        for port in &mut self.all {
            let is_on_80 = port.publications.iter().any(|it| it.outer == Some(80));
            let is_usual = WEB_PORTS.contains(&port.number) && !udp.contains(&port.number);
            let is_known_web = match known.map(|known| (known.kind, known.ports[0] == port.number))
            {
                Some((Kind::Web | Kind::Console, is_first)) => is_first || is_usual,
                Some((Kind::Store | Kind::Other, _)) => false,
                None => is_usual,
            };
            port.is_web = port.is_tcp() && (is_known_web || is_on_80 || port.is_http);
            port.is_http &= !self.is_store;
            let plain = format!("{}-{}", if port.is_tcp() { "tcp" } else { "udp" }, port.number);
            let given = port.given_name.as_deref().map(draft::name);
            let mut names = given.into_iter().chain(port.is_web.then(|| "http".into()));
            port.name = names.find(|name| taken.insert(name.clone())).unwrap_or(plain);
        }
    }

    pub fn tcp(&self) -> impl Iterator<Item = &Port> {
        self.all.iter().filter(|it| it.is_tcp())
    }

    pub fn has_tcp(&self) -> bool {
        self.tcp().next().is_some()
    }

    pub fn may_listen(&self) -> bool {
        !self.all.is_empty() || self.is_left_to_image
    }

    pub fn is_store(&self) -> bool {
        self.is_store
    }

    /// It serves, but not the world.
    pub fn is_only_for_others(&self) -> bool {
        let is_public = self.all.iter().any(|it| it.has(&[Sign::Published, Sign::Labelled]));
        let serves = self.tcp().any(|it| it.has(&[Sign::Usual, Sign::Exposed]));
        serves && (self.is_store || !is_public)
    }

    /// Calls by HTTP survive a handover, and those by TCP only if their connections are short.
    pub fn write(&self, service: &Service, routed: &BTreeSet<u16>, draft: &mut TableDraft) {
        let node = service.node;
        let speaks_http = |port: &Port| port.is_http && !routed.contains(&port.number);
        match &self.all[..] {
            [] if self.is_left_to_image => {
                let message = "its port is not stated, so it is the image's one EXPOSE. Set `port` if that is wrong, or `port = false` if it listens on nothing";
                draft.note(NoteKind::ToDo, node, message);
            }
            [] => {
                draft.set("port", false, node);
                if service.is_on_host_network() {
                    // Two replicas at once would want the same ports of the host.
                    draft.set("persistent", true, node);
                } else if let Some(port) = self.doubtful {
                    let message = format!(
                        "it is taken for a worker. If others call it, set `port = {port}` and name it in their `uses`"
                    );
                    draft.note(NoteKind::ToDo, node, message);
                } else {
                    draft.note(
                        NoteKind::Changed,
                        node,
                        "nothing shows that it listens, so it is a worker",
                    );
                }
            }
            [port] if port.is_tcp() => {
                draft.set("port", i64::from(port.number), node);
                if speaks_http(port) {
                    draft.set("protocol", "http", node);
                }
            }
            all => {
                for port in all {
                    let from = port.publications.first().map_or(node, |it| &it.from);
                    let value = port.to_toml(speaks_http(port), draft);
                    draft.set(key("ports", &port.name), value, from);
                }
            }
        }
    }
}

impl Port {
    fn to_toml(&self, speaks_http: bool, draft: &mut TableDraft) -> Value {
        let number = Value::from(i64::from(self.number));
        if let Some(Publication { outer, address, from }) =
            self.publications.first().filter(|_| !self.is_tcp())
        {
            let at = SocketAddr::new(
                address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()),
                outer.unwrap_or(self.number),
            );
            let message =
                "UDP is published on its replica's node, not on the edges. Pin it with `placement`";
            draft.note(NoteKind::Changed, from, message);
            return table([
                ("port", number),
                ("protocol", "udp".into()),
                ("published", at.to_string().into()),
            ]);
        }
        if !self.is_tcp() {
            return format!("{}/udp", self.number).into();
        }
        let mut keys = toml::Table::new();
        keys.extend(self.is_optional.then(|| ("optional".into(), true.into())));
        keys.extend(speaks_http.then(|| ("protocol".into(), "http".into())));
        if keys.is_empty() {
            return number;
        }
        keys.insert("port".into(), number);
        keys.into()
    }
}
