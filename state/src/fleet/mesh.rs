//! Who is in the mesh, at which address, and with which peers.

use shared::base::address::is_private;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use shared::base::ids::NodeId;
use shared::base::units::Now;
use shared::wire::mesh::{MAX_MESH_NODES, MeshFitness, MeshOffer, MeshPeer, WantedMesh};
use shared::wire::{Problem, ProblemCode};

use super::Fleet;
use crate::records::{Lifecycle, Mesh, MeshMember, MeshStage, Node, Plane, Record, Settings};

fn conflict(detail: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::Conflict, detail)
}

impl Fleet {
    pub fn mesh_stage(&self) -> Option<MeshStage> {
        self.settings.mesh.map(|it| it.stage)
    }

    /// That of whatever starts now.
    pub fn plane(&self) -> Plane {
        if self.mesh_stage() >= Some(MeshStage::Moving) { Plane::Mesh } else { Plane::Host }
    }

    /// Where other nodes fetch copies of its volumes.
    pub fn copy_address(&self, node: &Node) -> SocketAddr {
        SocketAddr::new(node.ip_on(self.plane()), node.host.address.port())
    }

    /// Gives each node that lacks one a place in it, or takes them all away.
    pub fn set_mesh(&mut self, mesh: Option<Mesh>) {
        if self.settings.mesh != mesh {
            self.set_settings(Settings { mesh, ..self.settings.clone() });
        }
        let is_outdated = |it: &&Arc<Node>| {
            it.lifecycle != Lifecycle::Expected && it.mesh.is_some() != mesh.is_some()
        };
        for node in self.nodes().filter(is_outdated).cloned().collect::<Vec<_>>() {
            let mesh = self.new_mesh_member(node.id);
            self.put(Record::Node(Arc::new(Node { mesh, ..Node::clone(&node) })));
        }
    }

    pub(super) fn new_mesh_member(&self, id: NodeId) -> Option<MeshMember> {
        let network = self.settings.mesh?.network;
        let taken: BTreeSet<Ipv4Addr> =
            self.nodes().filter_map(|it| Some(it.mesh.as_ref()?.address)).collect();
        let address = network.addresses_for(id).find(|it| !taken.contains(it))?;
        Some(MeshMember { address, key: None, public_address: None, translated_to: None })
    }

    /// Whether a new host suits the fleet, with its mesh or without one.
    pub fn check_mesh_fitness(
        &self,
        address: IpAddr,
        fitness: &MeshFitness,
    ) -> Result<(), Problem> {
        match (self.settings.mesh, fitness) {
            (_, MeshFitness::Needed) if self.plane().is_host() => Err(conflict(format_args!(
                "this host's address {address} is public, and the fleet has no mesh, so traffic to replicas is not \
                 encrypted. Run `tidewall mesh enable`, use a private network, or insist with --address"
            ))),
            (Some(_), MeshFitness::Unable(why)) => Err(conflict(format_args!(
                "the fleet has a mesh, which this host cannot join: {why}"
            ))),
            (Some(Mesh { network, .. }), _) if network.contains(address) => Err(conflict(
                format_args!("this host's address {address} is within the fleet's mesh, {network}"),
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn check_mesh_room(&self) -> Result<(), Problem> {
        if self.settings.mesh.is_some()
            && self.nodes().filter(|it| it.mesh.is_some()).count() >= MAX_MESH_NODES
        {
            return Err(conflict(format_args!(
                "the mesh is at its limit of {MAX_MESH_NODES} nodes"
            )));
        }
        Ok(())
    }

    /// `source` is where the offer came from, if that says anything about the node.
    pub fn take_mesh_offer(
        &mut self,
        id: NodeId,
        MeshOffer { key, public_address, own_addresses }: MeshOffer,
        source: Option<IpAddr>,
        now: Now,
    ) -> Result<(), Problem> {
        let node = self.member(id)?.clone();
        let Some(old) = &node.mesh else { return Ok(()) };
        // WireGuard would give that node's traffic to this one.
        let has_it = |it: &&Arc<Node>| {
            it.id != id && it.mesh.as_ref().is_some_and(|it| it.key.as_ref() == Some(&key))
        };
        if let Some(other) = self.nodes().find(has_it) {
            return Err(conflict(format_args!("{} has that WireGuard key", other.name)));
        }
        let seen = source.map(|it| Some(it).filter(|it| !own_addresses.contains(it)));
        // A router with several addresses must not have every node's peers sent again at each call.
        let is_alike =
            |new: &Option<IpAddr>| new.map(is_private) == old.translated_to.map(is_private);
        let translated_to = seen.filter(|it| !is_alike(it)).unwrap_or(old.translated_to);
        let new = MeshMember { key: Some(key), public_address, translated_to, ..*old };
        if new != *old {
            let new = Node { mesh: Some(new), ..Node::clone(&node) };
            if new.is_behind_nat() && !node.is_behind_nat() {
                self.log(now, None, format!("{} is behind NAT", node.name));
            }
            self.put(Record::Node(Arc::new(new)));
        }
        Ok(())
    }

    pub fn mesh_peers<'a>(&'a self, own: &'a Node) -> impl Iterator<Item = MeshPeer> {
        let others = self.nodes().filter(|it| it.id != own.id && own.can_reach(it));
        others.filter_map(|node| {
            let MeshMember { address, key, .. } = node.mesh.clone()?;
            Some(MeshPeer { node: node.id, key: key?, address, endpoint: node.mesh_endpoint() })
        })
    }

    pub fn mesh_of(&self, id: NodeId) -> Option<WantedMesh> {
        let (network, node) = (self.settings.mesh?.network, self.node(id)?);
        let MeshMember { address, key, .. } = node.mesh.clone()?;
        Some(WantedMesh { network, address, key, peers: self.mesh_peers(node).collect() })
    }

    pub(super) fn mark_mesh(&mut self, old: Option<&Record>, new: Option<&Record>) {
        let place = |record: Option<&Record>| match record? {
            Record::Node(node) => Some((node.mesh.clone()?, node.host.address)),
            _ => None,
        };
        let mesh = |record: Option<&Record>| match record? {
            Record::Settings(settings) => settings.mesh,
            _ => None,
        };
        if place(old) != place(new) || mesh(old) != mesh(new) {
            self.dirty.wanted_sets.extend(self.nodes.keys());
            self.dirty.copies = true;
        }
    }
}
