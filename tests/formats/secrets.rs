//! What is sealed: secrets, and the copies of records that nodes keep.

use std::path::Path;

use coordinator::vault::Vault;
use files::disk;
use shared::base::ids::FleetId;
use shared::wire::replica::WantedSet;
use state::fleet::Fleet;
use state::records::{NodeRecords, Record};
use transport::pki::ca::Authority;

use crate::whole::assert_whole;
use crate::{NODES, copy_of, sample, stores};

/// `dir` is a coordinator's state folder.
pub fn assert_secrets_open(dir: &Path, records: Vec<Record>) {
    let (vault, fleet) =
        (Vault::open(dir, true).unwrap(), Fleet::open(FleetId::from_bits(0), records));
    for (name, value) in [
        ("password", "correct horse"),
        ("key", "line one\nlíne two\n"),
        ("registry", "ci:horse"),
        ("spare", "unused"),
    ] {
        let revealed = vault.reveal(&fleet, &name.parse().unwrap(), None).unwrap();
        assert_eq!(str::from_utf8(&revealed.0), Ok(value));
    }
}

#[test]
fn secrets_unseal_to_their_values() {
    assert_secrets_open(&copy_of("fleet/coordinator").path("fleet/coordinator"), stores::records());
}

#[test]
fn each_nodes_deposit_has_the_fleets_seal_and_is_read_whole() {
    let copy = copy_of("fleet/coordinator");
    let authority = Authority::open_or_create(&copy.path("fleet/coordinator")).unwrap();
    for name in NODES {
        let file = sample("fleet").join(name).join("wanted.json");
        let recovery_snapshot =
            disk::load::<WantedSet>(&file).unwrap().unwrap().recovery_snapshot.unwrap();
        let records = NodeRecords::read(&recovery_snapshot).unwrap();
        assert_whole(name, &serde_json::from_str(&recovery_snapshot.text).unwrap(), &records);
        assert_eq!(records.node.name.as_str(), name);
        assert!(authority.has_sealed(
            records.node.id,
            &recovery_snapshot.text,
            recovery_snapshot.seal.unwrap()
        ));
    }
}
