//! How the store's records and a coordinator's keys bear on each other.

use std::sync::Arc;

use anyhow::Context;
use shared::api::plan::{Intent, Mode, Plan};
use shared::base::ids::OperationId;
use shared::spec::secret::Opaque;
use shared::spec::template::{Hole, Template};
use shared::wire::credentials::CaTrust;
use state::fleet::Fleet;
use state::records::{CaRecord, Key, Record, Rotation, RotationStep};
use transport::pki::key_set::FleetKeys;

use crate::store::Store;

/// The keys that a leader with `keys` is to have, by the committed record.
pub fn wanted_by(record: &CaRecord, keys: &FleetKeys) -> anyhow::Result<FleetKeys> {
    let trust = record.trust.unwrap_or(CaTrust::only(keys.own.id));
    let mut wanted = keys.arranged_as(trust).context(
        "the CA was replaced while this coordinator was down; stop it, and run `tidewall ha join` again",
    )?;
    if record.step() == Some(RotationStep::Sharing) {
        let made = keys.other.clone().filter(|it| it.succeeds(wanted.own.id));
        wanted.other = Some(made.map_or_else(|| wanted.own.successor(), Ok)?);
    }
    Ok(wanted)
}

/// For a store that does not know of them.
pub fn describing(keys: &FleetKeys) -> CaRecord {
    let rotation = keys.other.as_ref().map(|other| {
        let has_switched = keys.own.succeeds(other.id);
        let step = if has_switched { RotationStep::Switching } else { RotationStep::Trusting };
        Rotation { step, ..Rotation::default() }
    });
    CaRecord { trust: Some(keys.trust()), rotation, ..CaRecord::default() }
}

/// The stored plans that have sealed values, without those. Such a plan is only ever shown.
pub fn plans_without_sealed_values(
    fleet: &Fleet,
    store: &mut dyn Store,
) -> anyhow::Result<Vec<(OperationId, Arc<Plan>)>> {
    let blank = |hole: &Hole| match hole {
        Hole::Sealed(_) => Hole::Sealed(Opaque(Arc::default())),
        other => other.clone(),
    };
    let mut changed = Vec::new();
    for operation in fleet.operations().filter(|it| it.mode == Mode::Apply) {
        let Some(Record::Plan(id, old)) = store.get(&Key::Plan(operation.id))? else { continue };
        let mut plan = Plan::clone(&old);
        let Intent::Apply { file, .. } = &mut plan.intent else { continue };
        for spec in
            file.services.iter_mut().filter(|it| it.run.env.values().any(Template::is_hidden))
        {
            for text in Arc::make_mut(&mut Arc::make_mut(spec).run).env.values_mut() {
                *text = text.map_holes(blank);
            }
        }
        changed.extend((plan != *old).then(|| (id, Arc::new(plan))));
    }
    Ok(changed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_follow_the_record_forwards_and_never_back() {
        let dir = tempfile::tempdir().unwrap();
        let first = crate::keys::folder::open(dir.path(), false).unwrap();
        let sharing = CaRecord { rotation: Some(Rotation::default()), ..CaRecord::default() };
        let both = wanted_by(&sharing, &first).unwrap();
        assert!(wanted_by(&sharing, &both).unwrap() == both, "keys that no commit names are kept");
        let (old, new) = (first.own.id, both.trust().other.unwrap());
        let steps = [
            None,
            Some(CaTrust { issuer: old, other: Some(new) }),
            Some(CaTrust { issuer: new, other: Some(old) }),
            Some(CaTrust::only(new)),
        ];
        let record = |trust| CaRecord { trust, ..CaRecord::default() };
        for (at, trust) in steps.into_iter().enumerate().skip(1) {
            let keys = wanted_by(&record(trust), &both).unwrap();
            assert_eq!(describing(&keys).trust, trust);
            assert!(wanted_by(&record(trust), &first).is_err());
            for (stored_at, stored) in steps.into_iter().enumerate() {
                assert_eq!(
                    keys.are_later_than(stored),
                    at > 1 && stored_at < at,
                    "{at} {stored_at}"
                );
            }
        }
    }
}
