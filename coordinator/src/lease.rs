//! A coordinator's right to act, as it knows it without asking anyone.

use std::fmt;
use std::time::Instant;

use shared::base::ids::NodeName;
use shared::wire::{Problem, ProblemCode};
use tokio::sync::watch;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LeaseEnd {
    /// It was not renewed in time: etcd did not answer, or this process did not run.
    Expired,
    HandedTo(NodeName),
    MovedToEtcd,
    /// It was elected, and could not take charge.
    Unfit(String),
    Failed(String),
}

impl fmt::Display for LeaseEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Expired => f.write_str("its lease in etcd was not renewed in time"),
            Self::HandedTo(name) => write!(f, "its node is out of service, so {name} takes over"),
            Self::MovedToEtcd => f.write_str("the store has moved to etcd"),
            Self::Unfit(why) | Self::Failed(why) => f.write_str(why),
        }
    }
}

#[derive(Debug)]
enum LeaseState {
    /// With no end, for the one coordinator of a SQLite store.
    Valid(Option<Instant>),
    Ended(LeaseEnd),
}

/// It ends here no later than in etcd, and never begins again. Clones share their fate.
#[derive(Debug, Clone)]
pub struct Lease(watch::Sender<LeaseState>);

impl Lease {
    pub fn endless() -> Self {
        Self(watch::Sender::new(LeaseState::Valid(None)))
    }

    pub fn until(deadline: Instant) -> Self {
        Self(watch::Sender::new(LeaseState::Valid(Some(deadline))))
    }

    pub fn extend(&self, deadline: Instant) {
        self.0.send_if_modified(|state| match state {
            LeaseState::Valid(Some(old)) if Instant::now() < *old => {
                *old = deadline;
                true
            }
            LeaseState::Valid(_) | LeaseState::Ended(_) => false,
        });
    }

    /// The first reason is the one that is kept.
    pub fn end(&self, why: LeaseEnd) {
        let why = self.ending().unwrap_or(why);
        self.0.send_replace(LeaseState::Ended(why));
    }

    pub fn ending(&self) -> Option<LeaseEnd> {
        match &*self.0.borrow() {
            LeaseState::Valid(Some(deadline)) if Instant::now() >= *deadline => {
                Some(LeaseEnd::Expired)
            }
            LeaseState::Valid(_) => None,
            LeaseState::Ended(why) => Some(why.clone()),
        }
    }

    /// The problem tells a caller to ask again, since what it asked for may have been stored.
    pub fn check(&self) -> Result<(), Problem> {
        let Some(why) = self.ending() else { return Ok(()) };
        let detail = format_args!("this coordinator has stopped leading: {why}");
        Err(Problem::new(ProblemCode::Unavailable, detail))
    }

    pub async fn ended(&self) -> LeaseEnd {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(why) = self.ending() {
                return why;
            }
            let deadline = match *changes.borrow() {
                LeaseState::Valid(deadline) => deadline,
                LeaseState::Ended(_) => continue,
            };
            match deadline {
                Some(at) => drop(tokio::time::timeout_at(at.into(), changes.changed()).await),
                None => drop(changes.changed().await),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_renewal_that_comes_late_revives_nothing() {
        let (now, hour) = (Instant::now(), Duration::from_secs(3600));
        let lease = Lease::until(now);
        lease.extend(now + hour);
        lease.end(LeaseEnd::MovedToEtcd);
        assert_eq!(lease.ending(), Some(LeaseEnd::Expired));

        let lease = Lease::until(now + hour);
        assert_eq!(lease.check(), Ok(()));
        lease.end(LeaseEnd::MovedToEtcd);
        lease.extend(now + hour);
        assert_eq!(lease.check().unwrap_err().code, ProblemCode::Unavailable);
    }
}
