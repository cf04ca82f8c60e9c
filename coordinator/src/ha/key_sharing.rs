//! How the leader brings each change of the fleet's keys to its standbys.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::join_all;
use shared::base::ids::NodeName;
use shared::wire::ProblemCode;
use shared::wire::credentials::CaTrust;
use transport::client::Client;
use transport::pki::identity::Identity;
use transport::routes::peer::{KeyUpdate, PutKeys};

use super::enrolment;
use crate::actors::FleetHandle;
use crate::coordinators::{Coordinators, Member};
use crate::etcd::Etcd;
use crate::keys::Keys;

const RETRY: Duration = Duration::from_secs(1);
/// A standby may restart between two looks at etcd, with files that were put back.
const REMINDER: Duration = Duration::from_secs(60);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

type Report = Result<CaTrust, String>;

async fn give(keys: &Keys, peer: &Member, update: &KeyUpdate) -> Report {
    let client =
        Client::new(peer.peer_address, &Identity::Coordinator, &keys.credential().current());
    let request = PutKeys::request(update).timeout(CALL_TIMEOUT);
    let answer = client.map_err(|error| format!("{error:#}"))?.execute(request).await;
    answer.map_err(|problem| match problem.code {
        ProblemCode::NotFound => "it needs a newer Tidewall".into(),
        _ => problem.detail,
    })
}

/// Of the leader, and of each standby that is up.
async fn share(
    etcd: &Etcd,
    keys: &Keys,
    coordinators: &Coordinators,
    update: &KeyUpdate,
) -> BTreeMap<NodeName, Report> {
    let own = update.keys.own.clone();
    let noted = etcd.spawn(|etcd| enrolment::note_ca(etcd, own)).await;
    let noted = noted.unwrap_or_else(|error| Err(error.to_string()));
    let standbys = coordinators.others().into_iter().filter(|known| known.is_up);
    let given =
        standbys.map(async |it| (it.member.name.clone(), give(keys, &it.member, update).await));
    let own = (coordinators.own().name.clone(), noted.map(|()| update.keys.trust()));
    join_all(given).await.into_iter().chain([own]).collect()
}

/// A fleet that has only its first CA sends nothing.
pub async fn keep_keys_shared(
    etcd: Etcd,
    keys: Keys,
    coordinators: Coordinators,
    fleet: FleetHandle,
) -> Infallible {
    let (mut members, mut changes, mut sequence) = (coordinators.changes(), keys.changes(), 0);
    loop {
        sequence += 1;
        let held = keys.clone();
        let update = fleet.read(move |engine, _| {
            let fleet = engine.fleet();
            let (epoch, revocations) = (fleet.counters().epoch, fleet.revocations());
            let update = KeyUpdate { keys: held.current(), epoch, sequence, revocations };
            Ok(Some(update).filter(|_| !fleet.ca().is_untouched()))
        });
        let is_done = match update.await {
            Ok(None) => true,
            Ok(Some(update)) => {
                let reports = share(&etcd, &keys, &coordinators, &update).await;
                let all_have_them = reports.values().all(|it| *it == Ok(update.keys.trust()));
                fleet.observe_keys(reports).await.is_ok() && all_have_them
            }
            Err(_) => false,
        };
        tokio::select! {
            _ = members.changed() => {}
            _ = changes.changed() => {}
            () = tokio::time::sleep(if is_done { REMINDER } else { RETRY }) => {}
        }
    }
}
