//! The Fleet actor's part in a rotation: the key files follow each commit, and never go ahead of one.

use engine::Engine;
use shared::base::units::Now;
use state::records::{CaRecord, RotationStep};

use super::resources::ActorResources;
use crate::keys::{Keys, records};
use crate::store::Store;

/// Before a new epoch is committed. It fails for a coordinator that lacks the store's keys.
pub fn match_store(keys: &Keys, engine: &mut Engine) -> anyhow::Result<()> {
    let held = keys.current();
    if held.are_later_than(engine.fleet().ca().trust) {
        engine.take_later_keys(records::describing(&held));
        reseal_strays(keys, engine);
    }
    records::wanted_by(engine.fleet().ca(), &held).map(drop)
}

/// Those that are under the other key of a rotation.
pub fn reseal_strays(keys: &Keys, engine: &mut Engine) {
    if let Some(rekeying) = engine.fleet().ca().trust.and_then(|it| keys.rekeying_to(it.issuer)) {
        engine.reseal(&rekeying);
    }
}

/// When the next round is needed.
#[derive(PartialEq, Eq)]
pub enum Next {
    NoSooner,
    AtOnce,
    /// Something has failed, and is to be tried again.
    Soon,
}

#[derive(Default)]
pub struct KeyTender {
    followed: Option<CaRecord>,
}

impl KeyTender {
    /// After a round, and before its orders go out.
    pub fn follow(
        &mut self,
        engine: &mut Engine,
        store: &mut dyn Store,
        resources: &ActorResources,
        now: Now,
    ) -> Next {
        let (ActorResources { keys, client_files, .. }, fleet) = (resources, engine.fleet());
        if self.followed.as_ref() == Some(fleet.ca()) {
            return Next::NoSooner;
        }
        let followed = keys.follow(fleet.ca(), fleet.counters().epoch);
        let followed = followed.and_then(|()| client_files.refresh(&fleet.revocations()));
        self.followed = followed.is_ok().then(|| fleet.ca().clone());
        let is_awaited = fleet.ca().rotation.is_some();
        if followed.is_ok()
            && fleet.ca().step() == Some(RotationStep::Retiring)
            && engine.has_yet_to_report(keys.trust())
            && let Err(error) = store.forget_history()
        {
            let warning = format!(
                "warning: the store's history still has values under the old key ({error:#}). \
                 Another rotation clears them"
            );
            engine.note_in_rotation(warning, now);
        }
        match followed {
            Ok(()) if engine.observe_own_keys(Ok(keys.trust())) && is_awaited => Next::AtOnce,
            Ok(()) => Next::NoSooner,
            Err(error) => fail(engine, &error),
        }
    }

    /// After a round's effects have begun. It leaves its writes for the next round to commit.
    pub fn switch(
        &mut self,
        engine: &mut Engine,
        store: &mut dyn Store,
        keys: &Keys,
        now: Now,
    ) -> Next {
        let Some(rekeying) = engine.due_switch().and_then(|new| keys.rekeying_to(new)) else {
            return Next::NoSooner;
        };
        match records::plans_without_sealed_values(engine.fleet(), store) {
            Ok(plans) => {
                engine.switch_keys(&rekeying, plans, now);
                Next::AtOnce
            }
            Err(error) => {
                tracing::error!("cannot switch to the new keys: {error:#}");
                Next::Soon
            }
        }
    }
}

fn fail(engine: &mut Engine, error: &anyhow::Error) -> Next {
    if engine.observe_own_keys(Err(format!("{error:#}"))) {
        tracing::error!("cannot bring the key files up to date: {error:#}");
    }
    Next::Soon
}
