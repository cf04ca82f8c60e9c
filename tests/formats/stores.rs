//! The coordinator's records, in SQLite and in etcd.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::Path;

use coordinator::etcd::{Etcd, Revision, Txn, TxnOp, Unchanged, access};
use coordinator::lease::Lease;
use coordinator::store::{self, EtcdStore, Store, Term};
use serde_json::Value;
use shared::api::coordinators::EtcdAccess;
use shared::base::ids::OperationId;
use state::records::{Key, Record};

use crate::whole::assert_whole;
use crate::{copy_of, json_in, sample};

const STORE: &str = "fleet/coordinator/fleet.db";
const KINDS: &str = "access_token acme_account acme_host administrator appointment audit counters \
                     departure event group join_token local_port node operation plan replica \
                     revision secret service settings task tenure volume";

/// The sample fleet's, but for its plans.
pub fn records() -> Vec<Record> {
    store::open(&copy_of("fleet/coordinator").path(STORE)).unwrap().records
}

/// With the plans, which only a look-up gives.
pub fn all_records(store: &mut dyn Store) -> Vec<Record> {
    let mut records = store.load().unwrap();
    let operations = records.iter().filter_map(|record| match record.key() {
        Key::Operation(id) => Some(id),
        _ => None,
    });
    for id in operations.collect::<Vec<OperationId>>() {
        records.extend(store.get(&Key::Plan(id)).unwrap());
    }
    records
}

/// By kind and name, without the product's help.
fn rows(file: &Path) -> BTreeMap<(String, String), Value> {
    let connection = rusqlite::Connection::open(file).unwrap();
    let mut query = connection.prepare("SELECT kind, name, value FROM records").unwrap();
    let rows = query.query_map([], |row| {
        Ok(((row.get(0)?, row.get(1)?), serde_json::from_str(&row.get::<_, String>(2)?).unwrap()))
    });
    rows.unwrap().map(Result::unwrap).collect()
}

#[test]
fn every_record_in_sqlite_is_read_whole_and_found_by_its_key() {
    let copy = copy_of("fleet/coordinator");
    let mut rows = rows(&copy.path(STORE));
    let kinds: BTreeSet<_> = rows.keys().map(|(kind, _)| kind.as_str()).collect();
    assert_eq!(kinds, KINDS.split(' ').collect());

    let mut opened = store::open(&copy.path(STORE)).unwrap();
    assert_eq!(opened.damage, None);
    for record in all_records(&mut *opened.store) {
        let (kind, name) = record.key().parts();
        let original = rows.remove(&(kind.into(), name.clone())).expect("its key is the same");
        assert_whole(format_args!("{kind} {name}"), &original, &record);
        assert_eq!(opened.store.get(&record.key()).unwrap(), Some(record));
    }
    assert!(rows.is_empty(), "never read: {:?}", rows.keys());
}

#[test]
fn the_settings_of_a_fleet_on_hold_are_read_whole() {
    let original = json_in(&sample("settings-on-hold.json"));
    let record: Record = serde_json::from_value(original.clone()).unwrap();
    assert!(matches!(&record, Record::Settings(settings) if settings.hold.is_some()));
    assert_whole("settings", &original, &record);
}

#[test]
fn etcd_toml_gives_the_endpoints_and_the_credential() {
    let dir = sample("etcd");
    let access = access::load(&dir).unwrap().unwrap();
    assert_eq!(access.endpoints, ["https://127.0.0.1:9434"]);
    assert_eq!(access.prefix, "/tidewall/");
    let read = [&access.ca, &access.certificate, &access.key];
    for (read, file) in read.into_iter().zip(["etcd-ca.pem", "etcd.pem", "etcd.key"]) {
        assert_eq!(*read.as_ref().unwrap().0, fs::read(dir.join(file)).unwrap());
    }
    Etcd::new(&access).unwrap();
}

/// Puts the dump into a real etcd. `originals` picks the records out of it.
fn open_in_etcd(dump: &str, originals: fn(&BTreeMap<String, String>) -> Vec<Value>) {
    let dump = flate2::read::GzDecoder::new(File::open(sample("etcd").join(dump)).unwrap());
    let keys: BTreeMap<String, String> = serde_json::from_reader(dump).unwrap();
    let cluster = kit::etcd::Cluster::of(1, &[]);
    let (endpoints, prefix) = (vec![cluster.url(0)], "/tidewall/".to_owned());
    let access = EtcdAccess { endpoints, prefix, ca: None, certificate: None, key: None };
    let etcd = Etcd::new(&access).unwrap();
    let put = |(key, value): (&String, &String)| {
        TxnOp::put(key.strip_prefix(&access.prefix).unwrap(), value.clone())
    };
    for batch in keys.iter().collect::<Vec<_>>().chunks(100) {
        let txn = Txn { provided: Vec::new(), then: batch.iter().copied().map(put).collect() };
        etcd.wait(|etcd| async move { etcd.txn(&txn, kit::PATIENCE).await }).unwrap();
    }

    let fence = Unchanged("no leader".into(), Revision::default());
    let mut store = EtcdStore::open(etcd, Term { fence, lease: Lease::endless() }).unwrap();
    let read = all_records(&mut store);
    let read: BTreeMap<_, _> = read.into_iter().map(|record| (record.key(), record)).collect();
    let originals = originals(&keys);
    assert_eq!(read.len(), originals.len());
    assert_eq!(
        read.keys().map(|key| key.parts().0).collect::<BTreeSet<_>>(),
        KINDS.split(' ').collect()
    );
    for original in originals {
        let key = serde_json::from_value::<Record>(original.clone()).unwrap().key();
        assert_whole(format_args!("{key:?}"), &original, &read[&key]);
        assert_eq!(store.get(&key).unwrap().as_ref(), read.get(&key));
    }
}

/// The values whose keys begin so, each with its parts joined.
fn values(keys: &BTreeMap<String, String>, start: &str) -> Vec<String> {
    let mut values = BTreeMap::<_, String>::new();
    for (key, part) in keys.iter().filter(|(key, _)| key.starts_with(start)) {
        values.entry(key.split_once('#').unwrap().0).or_default().push_str(part);
    }
    values.into_values().collect()
}

#[test]
fn every_record_in_etcd_is_read_whole_and_found_by_its_key() {
    open_in_etcd("keys.json.gz", |keys| {
        let all = [values(keys, "/tidewall/records/"), values(keys, "/tidewall/plans/")].concat();
        all.iter().map(|json| serde_json::from_str(json).unwrap()).collect()
    });
}

#[test]
fn a_journal_that_was_left_in_etcd_is_read_whole() {
    open_in_etcd("keys-with-journal.json.gz", |keys| {
        let record = |line: &str| serde_json::from_str(line.split_once(' ').unwrap().1).unwrap();
        values(keys, "/tidewall/journal")[0].lines().map(record).collect()
    });
}
