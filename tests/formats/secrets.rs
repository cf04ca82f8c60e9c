//! What is sealed: secrets, and the copies of records that nodes keep.

use std::path::Path;

use coordinator::vault::Vault;
use planner::fleet::{Fleet, Record};
use planner::recovery::NodeRecords;
use shared::ids::FleetId;
use shared::wire::replica::WantedSet;
use transport::ca::Authority;
use transport::disk;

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
        let deposit = disk::load::<WantedSet>(&file).unwrap().unwrap().deposit.unwrap();
        let records = NodeRecords::read(&deposit).unwrap();
        assert_whole(name, &serde_json::from_str(&deposit.text).unwrap(), &records);
        assert_eq!(records.node.name.as_str(), name);
        assert!(authority.has_sealed(records.node.id, &deposit.text, deposit.seal.unwrap()));
    }
}
