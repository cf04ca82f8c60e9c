//! What `up` will do on each host. It decides from the hosts' facts, and touches nothing.

mod names;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};

use shared::api::plan::fleet_label;
use shared::api::status::NodeState;
use shared::base::ids::{FleetId, FleetName, NodeName};
use shared::wire::mesh::{self, MeshNetwork};
use shared::wire::node::NodeRole;
use transport::http::address::is_private;

use super::addresses::{self, Given, Reach};
use super::facts::{Coordinator, Facts, FleetNode};
use crate::package::Package;
use crate::ssh::Destination;

const HTTP_PORT: u16 = 80;
const HTTPS_PORT: u16 = 443;

pub struct Host {
    pub destination: Destination,
    /// The error says why it cannot be reached.
    pub facts: Result<Facts, String>,
    pub name: Option<NodeName>,
    pub given: Given,
    /// `None` if the user has named no edge at all.
    pub is_edge: Option<bool>,
}

pub struct Request<'a> {
    pub hosts: &'a [Host],
    pub packages: &'a [Package],
    pub fleet_name: Option<&'a FleetName>,
    /// That of the context which the user has asked for.
    pub fleet: Option<FleetId>,
    /// For a new fleet. `None` if that is to have no mesh.
    pub mesh_network: Option<MeshNetwork>,
}

pub struct Plan {
    /// The error says why nothing can be done on any host.
    pub fleet: Result<Fleet, String>,
    /// In the order of the request. An error is why that host is left out.
    pub hosts: Vec<Result<Work, String>>,
}

pub struct Fleet {
    /// `None` for a new one.
    pub id: Option<FleetId>,
    pub name: Option<FleetName>,
    /// It exists, and is to get `name`.
    pub gets_name: bool,
    /// The host on whose coordinator commands run.
    pub lead: usize,
    /// Where other hosts call that.
    pub address: SocketAddr,
    /// `None` for a fleet that has no mesh.
    pub mesh_network: Option<MeshNetwork>,
}

#[derive(Default)]
pub struct Work {
    /// `None` for a coordinator that is no node.
    pub node: Option<NodeName>,
    pub roles: Vec<NodeRole>,
    pub is_coordinator: bool,
    pub package: Option<Package>,
    /// The package replaces the first release, or a half-installed one, on a host that is in the fleet.
    pub is_upgrade: bool,
    /// Its coordinator leads, and is not a standby.
    pub is_leader: bool,
    pub more_packages: Vec<String>,
    pub set_up: Option<SetUp>,
    pub warnings: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum SetUp {
    Init(Reach),
    Join {
        address: Option<IpAddr>,
        public_address: Option<IpAddr>,
        is_behind_nat: bool,
    },
    /// An earlier run was cut off after the host had got its identity.
    FinishJoining,
}

impl Work {
    pub fn changes_nothing(&self) -> bool {
        self.package.is_none() && self.more_packages.is_empty() && self.set_up.is_none()
    }
}

impl Fleet {
    pub fn label(&self) -> String {
        match (self.id, &self.name) {
            (Some(id), name) => fleet_label(id, name.as_ref()),
            (None, name) => format!("{} (new)", name.as_ref().map_or("", FleetName::as_str)),
        }
    }
}

pub fn draw(request: &Request) -> Plan {
    let facts = usable_facts(request.hosts);
    let drafter = find_lead(request, &facts).and_then(|lead| Drafter::new(request, &facts, lead));
    let drafter = match drafter {
        Ok(drafter) => drafter,
        Err(blocker) => {
            let untouched = |facts: &Result<_, _>| facts.clone().map(|_: &Facts| Work::default());
            return Plan { fleet: Err(blocker), hosts: facts.iter().map(untouched).collect() };
        }
    };
    let mut hosts: Vec<_> = (0..facts.len()).map(|index| drafter.work(index)).collect();
    let is_hidden =
        |it: &&mut Work| matches!(it.set_up, Some(SetUp::Join { is_behind_nat: true, .. }));
    for work in hosts.iter_mut().flatten().filter(is_hidden).skip(1) {
        work.warnings.push(
            "it will have no tunnel to other hosts behind NAT, so its services cannot use theirs"
                .into(),
        );
    }
    let fleet = drafter.check(&hosts).map(|()| drafter.fleet());
    Plan { fleet, hosts }
}

fn usable_facts(hosts: &[Host]) -> Vec<Result<&Facts, String>> {
    let usable = |(index, host): (usize, &'_ Host)| -> Result<(), String> {
        let facts = host.facts.as_ref()?;
        let is_same = |other: &&Host| other.facts.as_ref().is_ok_and(|it| it.boot == facts.boot);
        if let Some(other) = hosts[..index].iter().find(is_same) {
            return Err(format!("it is the same host as {}", other.destination));
        }
        match &facts.coordinator {
            Some(Err(why)) => Err(format!(
                "its coordinator does not answer ({why}); see `systemctl status tidewall-coordinator`"
            )),
            _ => Ok(()),
        }
    };
    let checked = hosts.iter().enumerate().map(|it| (usable(it), it.1));
    checked.map(|(verdict, host)| verdict.and_then(|()| Ok(host.facts.as_ref()?))).collect()
}

/// The host of the fleet's coordinator, or the one where a new fleet begins. In doubt there is no
/// plan, since a second fleet beside the one that was meant is hard to undo.
fn find_lead(request: &Request, facts: &[Result<&Facts, String>]) -> Result<usize, String> {
    let reached = || facts.iter().enumerate().filter_map(|(at, it)| Some((at, *it.as_ref().ok()?)));
    let coordinators =
        || reached().filter_map(|(at, it)| Some((at, &it.running_coordinator()?.status)));
    let of_first = facts[0].as_ref().ok().and_then(|it| it.fleet());
    let found = coordinators().find(|(_, status)| match (request.fleet, request.fleet_name) {
        (Some(id), _) => status.fleet == id,
        (_, Some(name)) => {
            status.fleet_name.as_ref().map_or(of_first == Some(status.fleet), |its| its == name)
        }
        _ => true,
    });
    let first = &request.hosts[0].destination;
    let is_led = |fleet| coordinators().any(|(_, status)| status.fleet == fleet);
    let stray = reached().find_map(|(at, it)| Some((at, it.fleet().filter(|id| !is_led(*id))?)));
    let silent = (request.hosts.iter())
        .find(|it| it.facts.as_ref().is_ok_and(|it| matches!(it.coordinator, Some(Err(_)))));
    let nameless = coordinators().find(|(_, status)| status.fleet_name.is_none());
    if let Some((at, status)) = found {
        match status.fleet_name.as_ref().zip(request.fleet_name).filter(|(its, asked)| its != asked)
        {
            Some((its, asked)) => {
                Err(format!("the context is for the fleet {its}, and not for {asked}"))
            }
            None => Ok(at),
        }
    } else if let Some(id) = request.fleet {
        Err(format!(
            "the context is for the fleet {id}, whose coordinator answers on none of these hosts"
        ))
    } else if let Some(host) = silent {
        Err(format!("the coordinator on {} must answer first", host.destination))
    } else if facts[0].is_err() {
        Err(format!(
            "{first} is left out, and the first host is the coordinator; mend it, or name another first"
        ))
    } else if let Some((at, fleet)) = stray {
        Err(format!(
            "{} is a node of the fleet {fleet}; name the host of that fleet's coordinator too, or \
             run `tidewall leave` on the node",
            request.hosts[at].destination
        ))
    } else if let Some((at, _)) = nameless {
        let host = &request.hosts[at].destination;
        Err(format!(
            "the fleet on {host} has no name yet; to give it this one, name that host first"
        ))
    } else if of_first.is_some() {
        Err(format!(
            "{first} is in another fleet; `tidewall init --fleet` on its coordinator renames that"
        ))
    } else {
        Ok(0)
    }
}

struct Drafter<'a> {
    request: &'a Request<'a>,
    facts: &'a [Result<&'a Facts, String>],
    lead: usize,
    lead_facts: &'a Facts,
    /// `None` for a new fleet.
    coordinator: Option<&'a Coordinator>,
    /// That of the lead, if `init` is to run there.
    init: Option<Reach>,
    address: SocketAddr,
    names: Vec<Result<NodeName, String>>,
}

impl<'a> Drafter<'a> {
    fn new(
        request: &'a Request,
        facts: &'a [Result<&Facts, String>],
        lead: usize,
    ) -> Result<Self, String> {
        let lead_facts = facts[lead].clone()?;
        let coordinator = lead_facts.running_coordinator();
        let nodes = coordinator.map_or(&[][..], |it| &it.status.nodes);
        let usual = coordinator::Settings::default();
        let mut drafter = Self {
            request,
            facts,
            lead,
            lead_facts,
            coordinator,
            init: None,
            address: coordinator.map_or((usual.address, usual.port).into(), |it| it.address),
            names: names::choose(request.hosts, nodes),
        };
        let no_lead =
            |why| format!("{} cannot be the coordinator: {why}", request.hosts[lead].destination);
        // With a coordinator, this is an `init` that was cut off before its own host had joined.
        let is_unfinished =
            lead_facts.has_begun_init && nodes.is_empty() && lead_facts.membership.is_none();
        if coordinator.is_none() || is_unfinished {
            let mut reach = drafter.reach_of_lead().map_err(no_lead)?;
            if let Some(own) = coordinator.map(|it| it.address.ip()).filter(|it| *it != reach.own())
            {
                reach = Reach::at(own);
            }
            drafter.address.set_ip(reach.outer());
            drafter.init = Some(reach);
        }
        Ok(drafter)
    }

    fn others(&self, index: usize) -> impl Iterator<Item = (usize, &'a Facts)> {
        let all = self.facts.iter().enumerate().filter(move |(at, _)| *at != index);
        all.filter_map(|(at, facts)| Some((at, *facts.as_ref().ok()?)))
    }

    fn reach(&self, index: usize) -> Result<Reach, String> {
        let others: Vec<_> = self.others(index).map(|(_, facts)| facts).collect();
        Reach::of(self.facts[index].clone()?, self.request.hosts[index].given, &others)
    }

    /// Its public address, which hosts anywhere can join later. But two hosts without one reach each
    /// other only if the fleet is on the private network that they share with it.
    fn reach_of_lead(&self) -> Result<Reach, String> {
        let Given { address, public_address } = self.request.hosts[self.lead].given;
        let (places, others): (Vec<_>, Vec<_>) = self.others(self.lead).unzip();
        let has_private_host = places.iter().any(|at| self.reach(*at).is_ok_and(Reach::is_private));
        let reach = self.reach(self.lead)?;
        if self.request.mesh_network.is_none() && address.is_none() {
            let shared = addresses::shared_network(self.lead_facts, &others).map(Reach::Private);
            return shared
                .ok_or("--no-mesh needs a private network that all the hosts are in".into());
        }
        let may_choose = has_private_host && address.or(public_address).is_none();
        let is_good =
            reach.is_private() && others.iter().all(|it| addresses::is_beside(it, reach.own()));
        let shared =
            addresses::shared_network(self.lead_facts, &others).filter(|_| may_choose && !is_good);
        let unknown = self.request.hosts.iter().find(|host| host.facts.is_err());
        if let Some((private, unknown)) = shared.zip(unknown).filter(|_| !reach.is_private()) {
            return Err(format!(
                "its address would be {private} for good, and {} may not be in that network; \
                 reach that host first, or give this one's --address",
                unknown.destination
            ));
        }
        Ok(shared.map_or(reach, Reach::Private))
    }

    fn mesh_network(&self) -> Option<MeshNetwork> {
        let new = self.init.and(self.request.mesh_network);
        self.coordinator.and_then(|it| it.status.mesh).or(new)
    }

    fn fleet(&self) -> Fleet {
        let status = self.coordinator.map(|it| &it.status);
        let known = status.and_then(|it| it.fleet_name.clone());
        let of_lead = || self.names[self.lead].as_ref().ok()?.as_str().parse().ok();
        let asked = self.request.fleet_name.cloned();
        let name = known.clone().or(asked).or_else(|| of_lead().filter(|_| self.init.is_some()));
        let gets_name = self.init.is_none() && name != known;
        Fleet {
            id: status.map(|it| it.fleet),
            name,
            gets_name,
            lead: self.lead,
            address: self.address,
            mesh_network: self.mesh_network(),
        }
    }

    /// What keeps the whole plan from running.
    fn check(&self, hosts: &[Result<Work, String>]) -> Result<(), String> {
        if hosts[self.lead].is_err() {
            let lead = &self.request.hosts[self.lead].destination;
            let advice = if self.coordinator.is_none() { ", or name another first" } else { "" };
            return Err(format!("{lead} is the coordinator, and is left out; mend it{advice}"));
        }
        let upgrades = hosts.iter().flatten().any(|work| work.is_upgrade);
        let is_here = |address: IpAddr| {
            let mut planned = self.facts.iter().zip(hosts).filter(|(_, work)| work.is_ok());
            planned.any(|(facts, _)| facts.as_ref().is_ok_and(|it| it.addresses.contains(&address)))
        };
        let all = self.coordinator.map_or(&[][..], |it| &it.status.coordinators);
        match all.iter().find(|it| upgrades && all.len() > 1 && !is_here(it.address.ip())) {
            Some(absent) => Err(format!(
                "coordinators get a new package first, so name the host of {} too",
                absent.name
            )),
            None => Ok(()),
        }
    }

    fn work(&self, index: usize) -> Result<Work, String> {
        let facts = self.facts[index].clone()?;
        let own_fleet = self.coordinator.map(|it| it.status.fleet);
        let mut work = match facts.fleet() {
            Some(fleet) if Some(fleet) != own_fleet => {
                let name = facts.running_coordinator().and_then(|it| it.status.fleet_name.as_ref());
                return Err(format!("it is in another fleet, {}", fleet_label(fleet, name)));
            }
            Some(_) if index != self.lead || self.init.is_none() => self.member(index, facts)?,
            _ => self.newcomer(index, facts)?,
        };
        work.more_packages.clone_from(&facts.missing_packages);
        if work.package.is_some() {
            facts.check_fit()?;
        }
        Ok(work)
    }

    fn package_for(&self, facts: &Facts) -> Result<&'a Package, String> {
        facts.check_fit()?;
        let architecture = facts.architecture.as_deref().unwrap_or_default();
        let Some(package) = self.request.packages.iter().find(|it| it.architecture == architecture)
        else {
            return Err(format!("it needs a --package for {architecture}"));
        };
        match package.glibc.zip(facts.glibc).filter(|(needed, found)| found < needed) {
            Some((needed, found)) => Err(format!(
                "it has glibc {found}, and {} needs {needed}; give a --package that was built on {}",
                if package.file.is_some() { "the package" } else { "this program" },
                facts.system
            )),
            None => Ok(package),
        }
    }

    /// A fleet of a later release changes its version only by `upgrade`, which can go back.
    fn check_version(&self, package: &Package) -> Result<(), String> {
        let is_settled = self.coordinator.is_some() && !self.lead_facts.has_first_release;
        match self.lead_facts.version.as_ref().filter(|it| is_settled && **it != package.version) {
            Some(running) => Err(format!(
                "the fleet runs {running}, and this would install {}; give a --package of {running}, \
                 or run `tidewall upgrade` first",
                package.version
            )),
            None => Ok(()),
        }
    }

    fn node_of(&self, facts: &Facts) -> Result<Option<&'a FleetNode>, String> {
        let Some(member) = &facts.membership else { return Ok(None) };
        let mut nodes = self.coordinator.into_iter().flat_map(|it| &it.status.nodes);
        let node = nodes.find(|node| node.id == member.node && !member.is_removed);
        node.map(Some)
            .ok_or("it was removed from the fleet; run `tidewall leave` on it first".into())
    }

    fn member(&self, index: usize, facts: &Facts) -> Result<Work, String> {
        let is_coordinator = facts.coordinator.is_some();
        // A coordinator may well have outlived its own host's node.
        let node =
            self.node_of(facts).or_else(|why| if is_coordinator { Ok(None) } else { Err(why) })?;
        let mut work = Work {
            node: node.map(|it| it.name.clone()),
            roles: node.map(|it| it.roles.clone()).unwrap_or_default(),
            is_coordinator,
            is_leader: self.coordinator.is_some_and(|it| it.status.is_led_from(&facts.addresses)),
            ..Work::default()
        };
        if facts.version.is_none() {
            return Err(
                "it is in the fleet without the package, so `up` does not know how it is run"
                    .into(),
            );
        } else if facts.has_first_release || facts.is_half_installed {
            let package = self.package_for(facts)?;
            self.check_version(package)?;
            (work.package, work.is_upgrade) = (Some(package.clone()), true);
        } else if index == self.lead
            && let Some(offered) = self.request.packages.first()
            && let Some(running) = &facts.version
            && (offered.version != *running || offered.file.is_some())
        {
            work.warnings
                .push(format!("it keeps its package, {running}; `tidewall upgrade` changes that"));
        }
        let is_enabled = facts.membership.as_ref().is_some_and(|it| it.is_enabled);
        if node.is_some_and(|node| node.state == NodeState::Joining || !is_enabled) {
            work.set_up = Some(SetUp::FinishJoining);
        }
        let host = &self.request.hosts[index];
        let is_renamed = host.name.is_some() && host.name != work.node;
        if is_renamed || host.is_edge == Some(true) && !work.roles.contains(&NodeRole::Edge) {
            work.warnings.push(
                "it keeps its name and roles, which change only if it leaves and joins again"
                    .into(),
            );
        }
        let Given { address, public_address } = host.given;
        if work.set_up.is_some() && address.or(public_address).is_some() {
            work.warnings.push("it keeps the addresses that it has joined with; `tidewall readdress` on it changes them".into());
        }
        Ok(work)
    }

    fn newcomer(&self, index: usize, facts: &Facts) -> Result<Work, String> {
        let (host, init) = (&self.request.hosts[index], self.init.filter(|_| index == self.lead));
        let package = self.package_for(facts)?;
        self.check_version(package)?;
        let is_edge = host.is_edge.unwrap_or(init.is_some());
        let set_up =
            init.map_or_else(|| self.joining(index, facts), |reach| Ok(SetUp::Init(reach)))?;
        if is_edge && matches!(set_up, SetUp::Join { is_behind_nat: true, .. }) {
            return Err("it is behind NAT, so it cannot be an edge; if it is not, give its --public-address".into());
        }
        if let Some(network) = self.mesh_network()
            && let Some(address) = facts.addresses.iter().find(|it| network.contains(**it))
        {
            return Err(format!(
                "its address {address} is within the mesh's {network}; a new fleet takes another --mesh-network"
            ));
        }
        facts.check_free(agent::Settings::default().port, "the agent")?;
        if init.is_some() && self.coordinator.is_none() {
            facts.check_free(self.address.port(), "the coordinator")?;
        }
        let mut warnings = Vec::new();
        if facts.has_closed_ufw {
            let ports = if is_edge { "80,443,7400,7401" } else { "7400,7401" };
            warnings.push(format!(
                "ufw will shut the fleet out. First run there: ufw allow {ports}/tcp; ufw allow 7401/udp; ufw allow in on {}",
                mesh::INTERFACE
            ));
        }
        if is_edge {
            facts.check_free(HTTP_PORT, "an edge")?;
            warnings.extend(facts.check_free(HTTPS_PORT, "HTTPS").err());
        }
        Ok(Work {
            node: Some(self.names[index].clone()?),
            roles: [NodeRole::Worker]
                .into_iter()
                .chain(is_edge.then_some(NodeRole::Edge))
                .collect(),
            is_coordinator: init.is_some(),
            package: Some(package.clone()),
            set_up: Some(set_up),
            warnings,
            ..Work::default()
        })
    }

    /// `join` itself takes the address from which it reaches the coordinator.
    fn joining(&self, index: usize, facts: &Facts) -> Result<SetUp, String> {
        let (given, reach, lead) =
            (self.request.hosts[index].given, self.reach(index)?, self.address.ip());
        if self.mesh_network().is_none()
            && !addresses::has_private(facts)
            && given.address.is_none()
        {
            return Err(
                "it has only a public address, so the fleet needs `tidewall mesh enable` first"
                    .into(),
            );
        }
        if !is_private(lead) {
            let (address, public_address) = (given.address, reach.mapping());
            return Ok(SetUp::Join { address, public_address, is_behind_nat: reach.is_private() });
        }
        if !reach.is_private() && given.address.is_none() && !addresses::is_beside(facts, lead) {
            return Err(format!(
                "it is not in the private network of the coordinator, {lead}. Begin the fleet on a host \
                 with a public address, or give this one's --address if it does have a way there"
            ));
        }
        Ok(SetUp::Join {
            address: given.address,
            public_address: given.public_address,
            is_behind_nat: false,
        })
    }
}
