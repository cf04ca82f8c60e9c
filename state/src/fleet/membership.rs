//! Who may join the fleet, and what a member may change about itself.

use std::sync::Arc;

use shared::base::digest::Digest;
use shared::base::ids::{NodeId, NodeName};
use shared::base::units::Now;
use shared::wire::node::{
    ANOTHER_FLEET, Feature, Grant, HostFacts, HostReport, NodeRole, Rejoining,
};
use shared::wire::{Problem, ProblemCode};

use super::Fleet;
use crate::records::{
    Admission, Departure, JoinToken, Key, Lifecycle, Node, Phase, Record, Replica,
};

const MAX_NODES: usize = 10_000;
/// The latest are kept, and every one that a slot or a volume still refers to.
const KEPT_DEPARTURES: usize = 10_000;
const MAX_JOIN_TOKENS: usize = 1000;

pub struct Applicant {
    pub secret: Digest,
    /// The id that it gets if it is new.
    pub id: NodeId,
    pub name: NodeName,
    pub key: Digest,
    pub host: HostFacts,
    pub haproxy_problem: Option<String>,
}

fn conflict(detail: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::Conflict, detail)
}

impl Fleet {
    pub fn add_join_token(&mut self, token: JoinToken, now: Now) -> Result<(), Problem> {
        let expired = self.tokens.values().filter(|token| token.expires_at <= now.wall);
        for secret in expired.map(|token| token.secret).collect::<Vec<_>>() {
            self.delete(Key::JoinToken(secret));
        }
        if self.tokens.len() >= MAX_JOIN_TOKENS {
            return Err(conflict(format_args!("{MAX_JOIN_TOKENS} join tokens are valid already")));
        }
        self.put(Record::JoinToken(token));
        Ok(())
    }

    pub fn join_tokens(&self) -> impl Iterator<Item = &JoinToken> {
        self.tokens.values()
    }

    /// A node that has joined before proves itself by its key, and stays as it is, whatever the token
    /// grants. One that the store has lost is admitted anew under its own id.
    pub fn readmit(
        &mut self,
        Rejoining { node: id, roles, fleet }: Rejoining,
        applicant: Applicant,
        now: Now,
    ) -> Result<Arc<Node>, Problem> {
        let granted = self.grant_of(applicant.secret, now)?.roles;
        if fleet.is_some_and(|theirs| theirs != self.counters.fleet) {
            return Err(conflict(ANOTHER_FLEET));
        } else if self.knows_node(id) {
            let node = self.member(id)?.clone();
            if node.key != applicant.key {
                let detail = format_args!("this is not the key that {} joined with", node.name);
                return Err(Problem::new(ProblemCode::Forbidden, detail));
            }
            self.log(now, None, format!("{} rejoined", node.name));
            return Ok(node);
        } else if granted != roles {
            let roles = shared::base::text::joined(roles, " and ");
            return Err(conflict(format_args!("it needs a token for the same roles: {roles}")));
        }
        self.admit(Applicant { id, ..applicant }, now)
    }

    fn grant_of(&self, secret: Digest, now: Now) -> Result<Grant, Problem> {
        let token = self.tokens.get(&secret).filter(|token| token.expires_at > now.wall);
        token.map(|token| token.grant.clone()).ok_or_else(|| {
            Problem::new(ProblemCode::Unauthenticated, "the join token is unknown or has expired")
        })
    }

    /// Joining twice with the same key gives the same node, so a lost answer does no harm.
    pub fn admit(&mut self, applicant: Applicant, now: Now) -> Result<Arc<Node>, Problem> {
        let Applicant { secret, id, name, key, host, haproxy_problem } = applicant;
        let grant = self.grant_of(secret, now)?;
        if let Some(problem) = haproxy_problem.filter(|_| grant.roles.contains(&NodeRole::Edge)) {
            return Err(conflict(format_args!("the token is for an edge, but {problem}")));
        }
        match self.node_named(name.as_str()) {
            Some(node) if node.key == key => return Ok(node.clone()),
            Some(_) => return Err(conflict(format_args!("another node is already named {name}"))),
            None if self.nodes.len() >= MAX_NODES => {
                return Err(conflict(format_args!(
                    "the fleet is at its limit of {MAX_NODES} nodes"
                )));
            }
            None => self.check_host(id, &host).and_then(|()| self.check_mesh_room())?,
        }
        self.log(now, None, format!("{name} joined from {}", host.address));
        let lifecycle = Lifecycle::Joining;
        let mut node = Node {
            id,
            name,
            key,
            grant,
            host,
            lifecycle,
            duty: Default::default(),
            admission: Default::default(),
            joined_at: now.wall,
            // Its first report puts these right.
            features: Feature::ALL.into(),
            has_ipv6: false,
            firewall_sources: Default::default(),
            mesh: None,
        };
        self.fill_vacancy(&mut node, now);
        node.mesh = self.new_mesh_member(node.id);
        let node = Arc::new(node);
        self.put(Record::Node(node.clone()));
        Ok(node)
    }

    /// The node that a certificate names, or the answer for its holder.
    pub fn member(&self, id: NodeId) -> Result<&Arc<Node>, Problem> {
        self.node(id).ok_or_else(|| match self.departure(id) {
            Some(Departure { name, at, .. }) => Problem::new(
                ProblemCode::Removed,
                format_args!("{name} was removed from the fleet at {at}"),
            ),
            None => {
                Problem::new(ProblemCode::Forbidden, format_args!("node {id} is not in this fleet"))
            }
        })
    }

    pub fn set_admission(&mut self, id: NodeId, admission: Admission) {
        if let Some(node) = self.node(id).filter(|node| node.admission != admission) {
            self.put(Record::Node(Arc::new(Node { admission, ..Node::clone(node) })));
        }
    }

    /// Forgets the node's replicas. Its slots and volumes stay bound to it until they are dealt with.
    pub fn remove_node(&mut self, id: NodeId, now: Now) {
        let Some(name) = self.node(id).map(|node| node.name.clone()) else { return };
        for replica in self.replicas_on(id).map(|replica| replica.id).collect::<Vec<_>>() {
            self.delete(Key::Replica(replica));
        }
        self.delete(Key::Node(id));
        self.index.forget_if_vacant(id);
        if self.departures.len() >= KEPT_DEPARTURES {
            let unused = |old: &&Departure| {
                self.claims.services_on(old.id).next().is_none()
                    && self.volumes_on(old.id).next().is_none()
            };
            if let Some(oldest) = self.departures.values().filter(unused).min_by_key(|old| old.at) {
                self.delete(Key::Departure(oldest.id));
            }
        }
        self.put(Record::Departure(Departure { id, name, at: now.wall }));
    }

    /// Records what an agent says of its host when it starts.
    pub fn update_host(&mut self, id: NodeId, host: HostFacts) -> Result<(), Problem> {
        let node = self.member(id)?;
        let (old, new) = (node.host.address.ip(), host.address.ip());
        if old != new {
            return Err(conflict(format_args!(
                "{} is at {old}, not {new}; `tidewall readdress` gives a node a new address",
                node.name
            )));
        }
        if node.host != host {
            self.check_host(id, &host)?;
            self.put(Record::Node(Arc::new(Node { host, ..Node::clone(node) })));
        }
        Ok(())
    }

    /// Each replica that listens at the old address, or calls its proxy there, is replaced where it is.
    pub fn readdress(
        &mut self,
        id: NodeId,
        host: HostFacts,
        answers: impl Fn(NodeId) -> bool,
        now: Now,
    ) -> Result<(), Problem> {
        let node = self.member(id)?.clone();
        if node.host.address.ip() == host.address.ip() {
            return Ok(());
        }
        // Hosts may have swapped addresses. One that seems to answer there is soon found not to.
        if self.nodes().any(|it| it.host.address.ip() == host.address.ip() && answers(it.id)) {
            self.check_host(id, &host)
                .map_err(|problem| Problem::new(ProblemCode::Unavailable, problem))?;
        }
        self.log(
            now,
            None,
            format!("{} has moved from {} to {}", node.name, node.host.address, host.address),
        );
        let calls_there = |replica: &Replica| {
            let uses = self.service(&replica.service).map(|it| &it.run_of(replica.revision).uses);
            uses.into_iter()
                .flatten()
                .any(|used| self.local_port(id, used).is_some_and(|it| it.plane.is_host()))
        };
        let running = self.replicas_on(id).filter(|it| it.phase.is_wanted_on_node());
        let running = running.filter(|it| it.plane.is_host() || calls_there(it));
        for replica in running.cloned().collect::<Vec<_>>() {
            self.put(Record::Replica(Replica { phase: Phase::Stopping, ..replica }));
        }
        self.put(Record::Node(Arc::new(Node { host, ..Node::clone(&node) })));
        self.dirty.local_ports.insert(id);
        Ok(())
    }

    /// Notes that a node's agent has answered.
    pub fn welcome(&mut self, id: NodeId) {
        if let Some(node) = self.node(id).filter(|node| node.lifecycle == Lifecycle::Joining) {
            self.put(Record::Node(Arc::new(Node {
                lifecycle: Lifecycle::Ready,
                ..Node::clone(node)
            })));
        }
    }

    /// Renders and plans go by these, also while the node is silent.
    pub fn note_abilities(&mut self, id: NodeId, host: &HostReport) {
        if let Some(node) = self.node(id).filter(|node| !node.agrees_with(host)) {
            let mut features = host.features.clone();
            // An agent that is put back would find its files written for a feature that it lacks.
            if self.may_go_back() && !node.features.is_empty() {
                features.retain(|it| node.features.contains(it));
            }
            let noted = Node {
                features,
                has_ipv6: host.has_ipv6,
                firewall_sources: host.firewall_sources.clone(),
                ..Node::clone(node)
            };
            // A write sends the node its orders again, whose answer would lead back here.
            if noted != **node {
                self.put(Record::Node(Arc::new(noted)));
            }
        }
    }

    /// Nodes that share an address must not share ports. In a mesh, each needs a host of its own.
    fn check_host(&self, id: NodeId, host: &HostFacts) -> Result<(), Problem> {
        let ports = host.port_range.ports();
        let neighbours = self.nodes().filter(|other| other.host.address.ip() == host.address.ip());
        for other in neighbours.filter(|other| other.id != id) {
            match &other.mesh {
                // Private addresses repeat from one site to the next.
                Some(it) if it.translated_to.is_some() || it.key.is_none() => continue,
                Some(_)
                    if self.node(id).is_some_and(|it| it.control_address() != it.host.address) =>
                {
                    continue;
                }
                Some(_) => {
                    return Err(conflict(format_args!(
                        "{} already has the address {}",
                        other.name,
                        other.host_ip()
                    )));
                }
                None => {}
            }
            let theirs = other.host.port_range.ports();
            let overlap = ports.start() <= theirs.end() && theirs.start() <= ports.end();
            if overlap || other.host.address == host.address {
                return Err(conflict(format_args!(
                    "{} already has the address {} and the ports {}",
                    other.name, other.host.address, other.host.port_range
                )));
            }
        }
        Ok(())
    }
}
