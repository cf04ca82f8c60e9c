//! Keeps a lease in etcd, and with it takes the leader's key whenever that is free.
//!
//! It looks at intervals instead of watching: a few small reads a second need no stream that could
//! stall unnoticed, or fall behind a compaction.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use shared::base::digest::Digest;
use shared::base::ids::NodeName;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::council::{Council, Member};
use super::enrolment::{LEADER, Leader, Register, put, up_key};
use crate::etcd::{CALL_TIMEOUT, Error, Etcd, LeaseId, Txn};
use crate::lease::{Ending, Lease};
use crate::store::Term;

const LOOK_INTERVAL: Duration = Duration::from_millis(250);
const RENEWALS_IN_LEASE: u32 = 8;
/// One that has just started or lost its lease may soon do so again, so the others go first.
const DEFERENCE: Duration = Duration::from_secs(1);
/// One that could not take charge counts as down for this long, so that no leader hands over to it.
const ABSTENTION: Duration = Duration::from_secs(15);

#[derive(Debug, Clone)]
pub enum Role {
    /// An election is under way.
    Undecided,
    Leader(Term),
    /// To that leader.
    Standby(Member),
    /// It cannot take part for now, for this cause.
    Adrift(String),
    /// Nor can it ever, with these settings.
    Excluded(String),
}

impl PartialEq for Role {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Undecided, Self::Undecided) => true,
            (Self::Leader(one), Self::Leader(other)) => one.fence.1 == other.fence.1,
            (Self::Standby(one), Self::Standby(other)) => one == other,
            // What each member answers differs from call to call.
            (Self::Adrift(one), Self::Adrift(other)) => {
                one.split('(').next() == other.split('(').next()
            }
            _ => false,
        }
    }
}

pub struct Election {
    role: watch::Receiver<Role>,
    leave: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Election {
    pub fn join(etcd: &Etcd, council: Council, ca: Digest, life: Duration) -> Self {
        let ((publish, role), (leave, left)) =
            (watch::channel(Role::Undecided), oneshot::channel());
        let task = etcd.spawn(|etcd| async move {
            let mut candidate = Candidate { etcd, council, ca, life, role: publish, held: None };
            tokio::select! {
                _ = candidate.run() => {}
                _ = left => {}
            }
            if let Some((id, lease)) = candidate.held {
                lease.end(Ending::Failed("it is stopping".into()));
                let _ = candidate.etcd.revoke(id).await;
            }
        });
        Self { role, leave, task }
    }

    pub fn role(&mut self) -> Role {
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

struct Candidate {
    etcd: Etcd,
    council: Council,
    ca: Digest,
    life: Duration,
    role: watch::Sender<Role>,
    /// The last that it was granted.
    held: Option<(LeaseId, Lease)>,
}

impl Candidate {
    fn assume(&self, role: Role) {
        if *self.role.borrow() != role {
            self.role.send_replace(role);
        }
    }

    async fn run(&mut self) {
        loop {
            match self.enrol().await {
                Ok((id, lease)) => self.take_part(id, &lease).await,
                Err(role @ Role::Excluded(_)) => return self.assume(role),
                Err(role) => {
                    self.assume(role);
                    sleep(LOOK_INTERVAL).await;
                }
            }
        }
    }

    async fn enrol(&mut self) -> Result<(LeaseId, Lease), Role> {
        let adrift = |error: Error| Role::Adrift(error.to_string());
        let own = self.council.own();
        let mut register = Register::read(&self.etcd).await.map_err(adrift)?;
        if let Some(objection) = register.objection(own, self.ca) {
            return Err(Role::Excluded(objection));
        }
        if let Some(twin) = register.running(&own.name).filter(|it| it.address != own.address) {
            return Err(Role::Adrift(format!(
                "the coordinator at {} is also called {}; give each a `name` of its own",
                twin.address, own.name
            )));
        }
        // This process has the address, so that lease is one that nobody will renew.
        if let Some(earlier) = register.lease_of(&up_key(&own.name)) {
            self.etcd.revoke(earlier).await.map_err(adrift)?;
            register = Register::read(&self.etcd).await.map_err(adrift)?;
        }
        let asked_at = Instant::now();
        let (id, life) = self.etcd.grant(self.life).await.map_err(adrift)?;
        let lease = Lease::until(asked_at + life);
        self.held = Some((id, lease.clone()));
        let enrolment = register.enrolment(own, self.ca, id);
        let enrolled = self.etcd.txn(&enrolment, CALL_TIMEOUT).await.map_err(adrift)?;
        if enrolled.succeeded { Ok((id, lease)) } else { Err(Role::Undecided) }
    }

    /// Until the lease ends.
    async fn take_part(&self, id: LeaseId, lease: &Lease) {
        let ending = tokio::select! {
            ending = lease.ended() => ending,
            never = self.keep_renewed(id, lease) => match never {},
            never = self.keep_looking(id, lease) => match never {},
        };
        self.assume(Role::Undecided);
        match ending {
            Ending::HandedTo(successor) => {
                if let Err(error) = self.hand_over(id, successor).await {
                    tracing::warn!("cannot hand over, so there will be an election: {error}");
                }
            }
            Ending::Unfit(cause) if self.council.others().iter().any(|seat| seat.is_up) => {
                self.assume(Role::Adrift(cause));
                let _ = self.etcd.revoke(id).await;
                sleep(ABSTENTION).await;
            }
            _ => {}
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

    async fn keep_looking(&self, id: LeaseId, lease: &Lease) -> Infallible {
        let began = Instant::now();
        loop {
            match self.look(id, lease, began.elapsed() < DEFERENCE).await {
                Ok(Some(role)) => self.assume(role),
                Ok(None) => continue,
                // A leader and its standbys carry on for as long as their leases do.
                Err(_) if matches!(*self.role.borrow(), Role::Leader(_) | Role::Standby(_)) => {}
                Err(error) => self.assume(Role::Adrift(error.to_string())),
            }
            sleep(LOOK_INTERVAL).await;
        }
    }

    /// `None` if it has asked for the leader's key, and must look again.
    async fn look(&self, id: LeaseId, lease: &Lease, defers: bool) -> Result<Option<Role>, Error> {
        let register = Register::read(&self.etcd).await?;
        let name = &self.council.own().name;
        let is_own = register.lease_of(LEADER) == Some(id);
        let was_leading = matches!(*self.role.borrow(), Role::Leader(_));
        if register.lease_of(&up_key(name)) != Some(id) || (was_leading && !is_own) {
            lease.end(Ending::Failed("etcd no longer has its lease".into()));
            return Ok(Some(Role::Undecided));
        }
        self.council.update(register.seats());
        let fence = register.unchanged(LEADER);
        let role = match register.leader() {
            Some(Leader { has_accepted: true, .. }) if is_own => {
                Some(Role::Leader(Term { fence: fence.clone(), lease: lease.clone() }))
            }
            Some(_) if is_own => None,
            Some(Leader { has_accepted: true, name }) => {
                Some(register.running(&name).map_or(Role::Undecided, Role::Standby))
            }
            Some(_) => Some(Role::Undecided),
            None if defers && self.council.others().iter().any(|seat| seat.is_up) => {
                Some(Role::Undecided)
            }
            None => None,
        };
        if role.is_none() {
            if matches!(*self.role.borrow(), Role::Standby(_)) {
                self.assume(Role::Undecided);
            }
            let claim = put(LEADER, &Leader { name: name.clone(), has_accepted: true }, id);
            self.etcd.txn(&Txn { provided: vec![fence], then: vec![claim] }, CALL_TIMEOUT).await?;
        }
        Ok(role)
    }

    /// Ties the leader's key to the successor's lease, so that no other can win it.
    async fn hand_over(&self, id: LeaseId, name: NodeName) -> Result<(), Error> {
        let (register, up) = (Register::read(&self.etcd).await?, up_key(&name));
        if let Some(theirs) = register.lease_of(&up)
            && register.lease_of(LEADER) == Some(id)
        {
            let provided = vec![register.unchanged(LEADER), register.unchanged(&up)];
            let then = vec![put(LEADER, &Leader { name, has_accepted: false }, theirs)];
            self.etcd.txn(&Txn { provided, then }, CALL_TIMEOUT).await?;
        }
        Ok(())
    }
}
