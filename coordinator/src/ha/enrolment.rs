//! The coordinators' own keys in etcd.
//!
//! | Key under `coordinators/` | Has | Lasts |
//! |---|---|---|
//! | `ca` | The fingerprint of the fleet's CA | Until the CA is replaced |
//! | `members/NAME` | A [`Member`] | Until it is removed |
//! | `up/NAME` | The same | As long as its lease |
//! | `leader` | A [`Leader`] | As long as the leader's lease |

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shared::base::digest::Digest;
use shared::base::ids::NodeName;
use shared::wire::node::MAX_COORDINATORS;
use shared::wire::{Problem, ProblemCode};
use transport::pki::key_set::{FleetKeys, KeySet};

use crate::coordinators::{KnownMember, Member};
use crate::etcd::{CALL_TIMEOUT, Error, Etcd, KeyValue, LeaseId, Range, Txn, TxnOp, Unchanged};

pub const FOLDER: &str = "coordinators/";
pub const CA: &str = "coordinators/ca";
pub const LEADER: &str = "coordinators/leader";
const MEMBERS: &str = "coordinators/members/";
const UP: &str = "coordinators/up/";

#[derive(Serialize, Deserialize)]
pub struct Leader {
    pub name: NodeName,
    /// Not while it has only been handed the lead. It then still relays, so to relay to it
    /// could make a loop.
    pub has_accepted: bool,
}

pub fn put(key: impl Into<String>, value: &impl Serialize, lease: LeaseId) -> TxnOp {
    let value = serde_json::to_vec(value).expect("our types have string keys").into();
    TxnOp::Put { key: key.into(), value, lease }
}

pub fn up_key(name: &NodeName) -> String {
    format!("{UP}{name}")
}

fn member_key(name: &NodeName) -> String {
    format!("{MEMBERS}{name}")
}

/// All those keys, as of one revision.
pub struct Registrations(BTreeMap<String, KeyValue>);

impl Registrations {
    pub async fn read(etcd: &Etcd) -> Result<Self, Error> {
        let page = etcd.range(&Range::under(FOLDER), CALL_TIMEOUT).await?;
        Ok(Self(page.entries.into_iter().map(|entry| (entry.key.clone(), entry)).collect()))
    }

    fn value<T: serde::de::DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_slice(&self.0.get(key)?.value).ok()
    }

    pub fn lease_of(&self, key: &str) -> Option<LeaseId> {
        self.0.get(key).map(|entry| entry.lease)
    }

    pub fn unchanged(&self, key: &str) -> Unchanged {
        Unchanged(key.into(), self.0.get(key).map(|entry| entry.written_at).unwrap_or_default())
    }

    pub fn ca(&self) -> Option<Digest> {
        self.value(CA)
    }

    pub fn leader(&self) -> Option<Leader> {
        self.value(LEADER)
    }

    pub fn running(&self, name: &NodeName) -> Option<Member> {
        self.value(&up_key(name))
    }

    pub fn members(&self) -> Vec<KnownMember> {
        let keys = self.0.keys().filter(|key| key.starts_with(MEMBERS));
        let known =
            |member: Member| KnownMember { is_up: self.running(&member.name).is_some(), member };
        keys.filter_map(|key| self.value(key)).map(known).collect()
    }

    /// Why this coordinator can never take part as it is.
    pub fn objection(&self, own: &Member, keys: &FleetKeys) -> Option<String> {
        let others = self.members().into_iter().filter(|known| known.member.name != own.name);
        if self
            .ca()
            .is_some_and(|theirs| !keys.trust().includes(theirs) && !keys.own.succeeds(theirs))
        {
            let why = "the prefix in etcd.toml belongs to another fleet, or the CA was replaced while \
                       this coordinator was down. If it was, run `tidewall ha join` again";
            Some(why.into())
        } else if others.count() >= MAX_COORDINATORS {
            Some(format!("the fleet has {MAX_COORDINATORS} coordinators, which is the most"))
        } else {
            None
        }
    }

    pub fn enrolment(&self, own: &Member, ca: Digest, lease: LeaseId) -> Txn {
        let mut then = vec![
            put(member_key(&own.name), own, LeaseId::default()),
            put(up_key(&own.name), own, lease),
        ];
        then.extend((!self.0.contains_key(CA)).then(|| put(CA, &ca, LeaseId::default())));
        Txn { provided: vec![self.unchanged(CA), self.unchanged(&up_key(&own.name))], then }
    }
}

/// From then on, a coordinator that has only the old keys takes no part. It never goes back.
pub async fn note_ca(etcd: Etcd, keys: KeySet) -> Result<(), String> {
    let registrations = Registrations::read(&etcd).await.map_err(|error| error.to_string())?;
    if !registrations.ca().is_some_and(|known| keys.succeeds(known)) {
        return Ok(());
    }
    let then = vec![put(CA, &keys.id, LeaseId::default())];
    match etcd.txn(&Txn { provided: vec![registrations.unchanged(CA)], then }, CALL_TIMEOUT).await {
        Ok(outcome) if outcome.succeeded => Ok(()),
        Ok(_) => Err("another coordinator has written to etcd".into()),
        Err(error) => Err(error.to_string()),
    }
}

/// Of one that is down. It no longer counts towards the majority that artifacts need.
pub async fn remove(etcd: Etcd, name: NodeName) -> Result<(), Problem> {
    let unavailable = |error| Problem::new(ProblemCode::Unavailable, error);
    if !Registrations::read(&etcd).await.map_err(unavailable)?.0.contains_key(&member_key(&name)) {
        let detail = format_args!("there is no coordinator {name}");
        return Err(Problem::new(ProblemCode::NotFound, detail));
    }
    let txn = Txn {
        provided: vec![Unchanged(up_key(&name), Default::default())],
        then: vec![TxnOp::Delete(Range::key(&member_key(&name)))],
    };
    if etcd.txn(&txn, CALL_TIMEOUT).await.map_err(unavailable)?.succeeded {
        return Ok(());
    }
    Err(Problem::new(ProblemCode::Conflict, format_args!("{name} is running; stop it first")))
}
