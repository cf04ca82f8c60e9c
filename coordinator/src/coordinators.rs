//! The fleet's coordinators, as this one last saw them.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shared::api::coordinators::{CoordinatorState, CoordinatorStatus};
use shared::api::status::Status;
use shared::base::ids::{GroupName, NodeName};
use shared::base::text::joined;
use shared::wire::package::Installation;
use state::observed::Coordinator;
use state::observed::installers::CoordinatorHost;
use tokio::sync::watch;

/// What a coordinator tells the others of itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub name: NodeName,
    pub address: SocketAddr,
    /// Where it takes and gives artifacts, whoever leads.
    pub peer_address: SocketAddr,
    /// Those that its settings give a provider.
    pub groups: BTreeSet<GroupName>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub installation: Option<Installation>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KnownMember {
    pub member: Member,
    pub is_up: bool,
}

#[derive(Clone)]
pub struct Coordinators {
    own: Arc<Member>,
    /// In order of name, with this one's.
    members: watch::Sender<Vec<KnownMember>>,
}

impl Coordinators {
    pub fn alone(own: Member) -> Self {
        let members = watch::Sender::new(vec![KnownMember { member: own.clone(), is_up: true }]);
        Self { own: Arc::new(own), members }
    }

    pub fn own(&self) -> &Member {
        &self.own
    }

    /// For the election alone.
    pub fn update(&self, members: Vec<KnownMember>) {
        self.members.send_if_modified(|known| std::mem::replace(known, members) != *known);
    }

    pub fn changes(&self) -> watch::Receiver<Vec<KnownMember>> {
        self.members.subscribe()
    }

    pub fn others(&self) -> Vec<KnownMember> {
        self.members.borrow().iter().filter(|it| it.member.name != self.own.name).cloned().collect()
    }

    /// This one's first.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let others = self.others().into_iter().map(|known| known.member.address);
        [self.own.address].into_iter().chain(others).collect()
    }

    /// For the planner, to which one alone is none.
    pub fn for_planner(&self) -> Vec<Coordinator> {
        let members = self.members.borrow();
        let describe = |KnownMember { member, is_up }: &KnownMember| Coordinator {
            name: member.name.clone(),
            address: member.address.ip(),
            is_up: *is_up,
        };
        members.iter().filter(|_| members.len() > 1).map(describe).collect()
    }

    /// For the leader's planner.
    pub fn hosts(&self) -> Vec<CoordinatorHost> {
        let host = |member: &Member, is_up, is_leader| CoordinatorHost {
            name: member.name.clone(),
            installation: member.installation.clone(),
            is_up,
            is_leader,
        };
        let others = self.others().into_iter().map(|it| host(&it.member, it.is_up, false));
        others.chain([host(&self.own, true, true)]).collect()
    }

    /// For the leader to call.
    pub fn describe(&self, status: &mut Status) {
        status.leader = Some(self.own.name.clone());
        for KnownMember { member, is_up } in self.members.borrow().iter() {
            let (name, address) = (member.name.clone(), member.address);
            let state = if name == self.own.name {
                CoordinatorState::Leader
            } else if *is_up {
                CoordinatorState::Standby
            } else {
                CoordinatorState::Down
            };
            if state == CoordinatorState::Down {
                status.warnings.push(format!(
                    "the coordinator {name} is down; if for good, run `tidewall ha rm {name}`"
                ));
            } else if member.groups != self.own.groups {
                status.warnings.push(format!(
                    "the settings of {name} and {} differ in the provider of {}",
                    self.own.name,
                    joined(member.groups.symmetric_difference(&self.own.groups), ", ")
                ));
            }
            status.coordinators.push(CoordinatorStatus { name, address, state });
        }
    }
}
