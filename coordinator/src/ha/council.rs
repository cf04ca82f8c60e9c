//! The fleet's coordinators, as this one last saw them.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shared::api::coordinators::{CoordinatorState, CoordinatorStatus};
use shared::api::status::Status;
use shared::base::ids::{GroupName, NodeName};
use shared::base::text::joined;
use state::observed::Coordinator;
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
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Seat {
    pub member: Member,
    pub is_up: bool,
}

#[derive(Clone)]
pub struct Council {
    own: Arc<Member>,
    /// In order of name, with this one's.
    seats: watch::Sender<Vec<Seat>>,
}

impl Council {
    pub fn alone(own: Member) -> Self {
        let seats = watch::Sender::new(vec![Seat { member: own.clone(), is_up: true }]);
        Self { own: Arc::new(own), seats }
    }

    pub fn own(&self) -> &Member {
        &self.own
    }

    pub(super) fn update(&self, seats: Vec<Seat>) {
        self.seats.send_if_modified(|known| std::mem::replace(known, seats) != *known);
    }

    pub fn changes(&self) -> watch::Receiver<Vec<Seat>> {
        self.seats.subscribe()
    }

    pub fn others(&self) -> Vec<Seat> {
        self.seats.borrow().iter().filter(|it| it.member.name != self.own.name).cloned().collect()
    }

    /// This one's first.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let others = self.others().into_iter().map(|seat| seat.member.address);
        [self.own.address].into_iter().chain(others).collect()
    }

    /// For the planner, to which one alone is none.
    pub fn for_planner(&self) -> Vec<Coordinator> {
        let seats = self.seats.borrow();
        let describe = |Seat { member, is_up }: &Seat| Coordinator {
            name: member.name.clone(),
            address: member.address.ip(),
            is_up: *is_up,
        };
        seats.iter().filter(|_| seats.len() > 1).map(describe).collect()
    }

    /// For the leader to call.
    pub fn describe(&self, status: &mut Status) {
        status.leader = Some(self.own.name.clone());
        for Seat { member, is_up } in self.seats.borrow().iter() {
            let (name, address) = (member.name.clone(), member.address);
            let state = match is_up {
                _ if name == self.own.name => CoordinatorState::Leader,
                true => CoordinatorState::Standby,
                false => CoordinatorState::Down,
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
