//! Keeps a lease in etcd, and with it takes the leader's key whenever that is free.
//!
//! It polls instead of watching: a few small reads a second need no stream that could
//! stall unnoticed, or fall behind a compaction.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use shared::base::ids::NodeName;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::enrolment::{LEADER, Leader, Registrations, put, up_key};
use crate::coordinators::{Coordinators, Member};
use crate::etcd::{CALL_TIMEOUT, Error, Etcd, LeaseId, Txn};
use crate::keys::Keys;
use crate::lease::{Lease, LeaseEnd};
use crate::store::Term;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const RENEWALS_IN_LEASE: u32 = 8;
/// One that has just started or lost its lease may soon do so again, so the others go first.
const NEWCOMER_DELAY: Duration = Duration::from_secs(1);
/// One that could not take charge counts as down for this long, so that no leader hands over to it.
const UNFIT_PAUSE: Duration = Duration::from_secs(15);

#[derive(Debug, Clone)]
pub enum ElectionRole {
    /// An election is under way.
    Undecided,
    Leader(Term),
    /// To that leader.
    Standby(Member),
    /// It cannot take part for now, for this cause.
    Blocked(Obstacle),
    /// Nor can it ever, with these settings.
    Excluded(String),
}

impl PartialEq for ElectionRole {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Undecided, Self::Undecided) => true,
            (Self::Leader(one), Self::Leader(other)) => one.fence.1 == other.fence.1,
            (Self::Standby(one), Self::Standby(other)) => one == other,
            (Self::Blocked(one), Self::Blocked(other)) => one.is_same_as(other),
            (
                Self::Undecided
                | Self::Leader(_)
                | Self::Standby(_)
                | Self::Blocked(_)
                | Self::Excluded(_),
                _,
            ) => false,
        }
    }
}

/// What keeps a coordinator from taking part for now.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Obstacle {
    #[error(transparent)]
    Etcd(Error),
    #[error("the coordinator at {0} is also called {1}; give each a `name` of its own")]
    NameTaken(SocketAddr, NodeName),
    /// It was elected, and could not take charge.
    #[error("{0}")]
    Unfit(String),
}

impl Obstacle {
    fn is_same_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Etcd(one), Self::Etcd(other)) => one.summary() == other.summary(),
            (Self::NameTaken(one, _), Self::NameTaken(other, _)) => one == other,
            (Self::Unfit(one), Self::Unfit(other)) => one == other,
            (Self::Etcd(_) | Self::NameTaken(..) | Self::Unfit(_), _) => false,
        }
    }
}

pub struct Election {
    role: watch::Receiver<ElectionRole>,
    leave: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Election {
    pub fn join(etcd: &Etcd, coordinators: Coordinators, keys: Keys, life: Duration) -> Self {
        let ((publish, role), (leave, left)) =
            (watch::channel(ElectionRole::Undecided), oneshot::channel());
        let task = etcd.spawn(|etcd| async move {
            let mut candidate =
                ElectionCandidate { etcd, coordinators, keys, life, role: publish, granted: None };
            tokio::select! {
                _ = candidate.run() => {}
                _ = left => {}
            }
            if let Some((id, lease)) = candidate.granted {
                lease.end(LeaseEnd::Failed("it is stopping".into()));
                let _ = candidate.etcd.revoke(id).await;
            }
        });
        Self { role, leave, task }
    }

    pub fn role(&mut self) -> ElectionRole {
        self.role.borrow_and_update().clone()
    }

    /// Since the last call of [`Self::role`].
    pub async fn changed(&mut self) {
        if self.role.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Gives up the lease, so that no other has to wait for its end.
    pub async fn leave(self) {
        drop(self.leave);
        let _ = self.task.await;
    }
}

struct ElectionCandidate {
    etcd: Etcd,
    coordinators: Coordinators,
    keys: Keys,
    life: Duration,
    role: watch::Sender<ElectionRole>,
    /// The last that it was granted.
    granted: Option<(LeaseId, Lease)>,
}

impl ElectionCandidate {
    fn set_role(&self, role: ElectionRole) {
        if *self.role.borrow() != role {
            self.role.send_replace(role);
        }
    }

    async fn run(&mut self) {
        loop {
            match self.enrol().await {
                Ok((id, lease)) => self.take_part(id, &lease).await,
                Err(role @ ElectionRole::Excluded(_)) => return self.set_role(role),
                Err(role) => {
                    self.set_role(role);
                    sleep(POLL_INTERVAL).await;
                }
            }
        }
    }

    async fn enrol(&mut self) -> Result<(LeaseId, Lease), ElectionRole> {
        let blocked = |error: Error| ElectionRole::Blocked(Obstacle::Etcd(error));
        let own = self.coordinators.own();
        let mut registrations = Registrations::read(&self.etcd).await.map_err(blocked)?;
        if let Some(objection) = registrations.objection(own, &self.keys.current()) {
            return Err(ElectionRole::Excluded(objection));
        }
        if let Some(Err(error)) = registrations.ca().map(|ca| self.keys.catch_up(ca)) {
            return Err(ElectionRole::Blocked(Obstacle::Unfit(format!("{error:#}"))));
        }
        if let Some(twin) = registrations.running(&own.name).filter(|it| it.address != own.address)
        {
            return Err(ElectionRole::Blocked(Obstacle::NameTaken(twin.address, own.name.clone())));
        }
        // This process has the address, so that lease is one that nobody will renew.
        if let Some(earlier) = registrations.lease_of(&up_key(&own.name)) {
            self.etcd.revoke(earlier).await.map_err(blocked)?;
            registrations = Registrations::read(&self.etcd).await.map_err(blocked)?;
        }
        let asked_at = Instant::now();
        let (id, life) = self.etcd.grant(self.life).await.map_err(blocked)?;
        let lease = Lease::until(asked_at + life);
        self.granted = Some((id, lease.clone()));
        let enrolment = registrations.enrolment(own, self.keys.trust().issuer, id);
        let enrolled = self.etcd.txn(&enrolment, CALL_TIMEOUT).await.map_err(blocked)?;
        if enrolled.succeeded { Ok((id, lease)) } else { Err(ElectionRole::Undecided) }
    }

    /// Until the lease ends.
    async fn take_part(&self, id: LeaseId, lease: &Lease) {
        let ending = tokio::select! {
            ending = lease.ended() => ending,
            never = self.keep_renewed(id, lease) => match never {},
            never = self.keep_polling(id, lease) => match never {},
        };
        self.set_role(ElectionRole::Undecided);
        match ending {
            LeaseEnd::HandedTo(successor) => {
                if let Err(error) = self.hand_over(id, successor).await {
                    tracing::warn!("cannot hand over, so there will be an election: {error}");
                }
            }
            LeaseEnd::Unfit(cause)
                if self.coordinators.others().iter().any(|known| known.is_up) =>
            {
                self.set_role(ElectionRole::Blocked(Obstacle::Unfit(cause)));
                let _ = self.etcd.revoke(id).await;
                sleep(UNFIT_PAUSE).await;
            }
            LeaseEnd::Unfit(_)
            | LeaseEnd::Expired
            | LeaseEnd::MovedToEtcd
            | LeaseEnd::Failed(_) => {}
        }
    }

    async fn keep_renewed(&self, id: LeaseId, lease: &Lease) -> Infallible {
        loop {
            let asked_at = Instant::now();
            if let Ok(life) = self.etcd.renew(id).await {
                lease.extend(asked_at + life);
            }
            sleep((self.life / RENEWALS_IN_LEASE).saturating_sub(asked_at.elapsed())).await;
        }
    }

    async fn keep_polling(&self, id: LeaseId, lease: &Lease) -> Infallible {
        let began = Instant::now();
        loop {
            match self.poll(id, lease, began.elapsed() < NEWCOMER_DELAY).await {
                Ok(Some(role)) => self.set_role(role),
                Ok(None) => continue,
                // A leader and its standbys carry on for as long as their leases do.
                Err(_)
                    if matches!(
                        *self.role.borrow(),
                        ElectionRole::Leader(_) | ElectionRole::Standby(_)
                    ) => {}
                Err(error) => self.set_role(ElectionRole::Blocked(Obstacle::Etcd(error))),
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// `None` if it has asked for the leader's key, and must poll again.
    async fn poll(
        &self,
        id: LeaseId,
        lease: &Lease,
        defers: bool,
    ) -> Result<Option<ElectionRole>, Error> {
        let registrations = Registrations::read(&self.etcd).await?;
        let name = &self.coordinators.own().name;
        let is_own = registrations.lease_of(LEADER) == Some(id);
        let was_leading = matches!(*self.role.borrow(), ElectionRole::Leader(_));
        if registrations.lease_of(&up_key(name)) != Some(id) || (was_leading && !is_own) {
            lease.end(LeaseEnd::Failed("etcd no longer has its lease".into()));
            return Ok(Some(ElectionRole::Undecided));
        }
        self.coordinators.update(registrations.members());
        let fence = registrations.unchanged(LEADER);
        let role = match registrations.leader() {
            Some(Leader { has_accepted: true, .. }) if is_own => {
                Some(ElectionRole::Leader(Term { fence: fence.clone(), lease: lease.clone() }))
            }
            Some(_) if is_own => None,
            Some(Leader { has_accepted: true, name }) => Some(
                registrations.running(&name).map_or(ElectionRole::Undecided, ElectionRole::Standby),
            ),
            Some(_) => Some(ElectionRole::Undecided),
            None if defers && self.coordinators.others().iter().any(|known| known.is_up) => {
                Some(ElectionRole::Undecided)
            }
            None => None,
        };
        if role.is_none() {
            if matches!(*self.role.borrow(), ElectionRole::Standby(_)) {
                self.set_role(ElectionRole::Undecided);
            }
            let claim = put(LEADER, &Leader { name: name.clone(), has_accepted: true }, id);
            self.etcd.txn(&Txn { provided: vec![fence], then: vec![claim] }, CALL_TIMEOUT).await?;
        }
        Ok(role)
    }

    /// Ties the leader's key to the successor's lease, so that no other can win it.
    async fn hand_over(&self, id: LeaseId, name: NodeName) -> Result<(), Error> {
        let (registrations, up) = (Registrations::read(&self.etcd).await?, up_key(&name));
        if let Some(theirs) = registrations.lease_of(&up)
            && registrations.lease_of(LEADER) == Some(id)
        {
            let provided = vec![registrations.unchanged(LEADER), registrations.unchanged(&up)];
            let then = vec![put(LEADER, &Leader { name, has_accepted: false }, theirs)];
            self.etcd.txn(&Txn { provided, then }, CALL_TIMEOUT).await?;
        }
        Ok(())
    }
}
