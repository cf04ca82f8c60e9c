//! One set of checks for both stores, and then what only etcd's must withstand.

mod faults;
mod link;

use std::collections::BTreeMap;

use coordinator::etcd::{Etcd, Revision, Unchanged};
use coordinator::lease::Lease;
use coordinator::store::{EtcdStore, Snapshot, Sqlite, Store, Term};
use kit::etcd::Cluster;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::json;
use shared::api::coordinators::EtcdAccess;
use shared::api::status::Event;
use shared::base::ids::{EventId, OperationId};
use shared::wire::credentials::Administrator;
use state::fleet::Write;
use state::records::{Key, Record};

use crate::{fleet, run};

type Model = BTreeMap<Key, Record>;
/// Opens the same store again, as the next coordinator would.
type Open<'a> = &'a dyn Fn() -> Box<dyn Store>;

fn put(record: Record) -> Write {
    (record.key(), Some(record))
}

fn event(id: u64, message: impl Into<String>) -> Write {
    let (id, message) = (EventId(id), message.into());
    put(Record::Event(Event { id, at: Default::default(), operation: None, message }))
}

fn events(ids: std::ops::Range<u64>, message: &str) -> Vec<Write> {
    ids.map(|id| event(id, message)).collect()
}

fn model_of(records: impl IntoIterator<Item = Record>) -> Model {
    let mut model = Model::new();
    for record in records {
        assert!(model.insert(record.key(), record).is_none(), "a record came twice");
    }
    model
}

fn contents(snapshot: Box<dyn Snapshot>) -> Model {
    let mut records = Vec::new();
    let mut take = |json: &str| Ok(serde_json::from_str(json).map(|it| records.push(it))?);
    snapshot.for_each(&mut take).unwrap();
    model_of(records)
}

fn apply(model: &mut Model, writes: &[Write]) {
    for (key, record) in writes.iter().cloned() {
        match record {
            Some(record) => model.insert(key, record),
            None => model.remove(&key),
        };
    }
}

#[track_caller]
fn commit(store: &mut dyn Store, model: &mut Model, writes: &[Write]) {
    store.commit(writes).unwrap();
    apply(model, writes);
}

/// Without `assert_eq`, which would print megabytes.
#[track_caller]
fn assert_holds(store: &mut dyn Store, model: &Model) {
    let mut without_plans = model.clone();
    without_plans.retain(|key, _| !matches!(key, Key::Plan(_)));
    let loaded = model_of(store.load().unwrap());
    assert!(loaded == without_plans, "{} records, not {}", loaded.len(), without_plans.len());
    assert!(contents(store.snapshot().unwrap()) == *model, "the snapshot differs");
}

fn a_plan() -> Record {
    let fleet = fleet().nodes(1).proxies(0).start();
    let plan = run(&fleet, "node cordon node-1 --dry-run --json").ok().json();
    serde_json::from_value(json!({ "plan": [1, plan] })).unwrap()
}

fn conform(open: Open) {
    let (mut store, mut model) = (open(), Model::new());
    assert_holds(&mut *store, &model);
    assert_eq!(store.get(&Key::Counters).unwrap(), None);

    // Names that begin with one another, or look like the stores' own punctuation.
    let named = |name: &str| {
        let name = name.to_owned();
        put(Record::Administrator(Administrator { name, expires_at: None, revoked_at: None }))
    };
    let names = ["", "a", "a#00000", "a#00001", "a b", "a%20b", "a/b", "a\n", "ä", "a'\"\\", "ab"];
    commit(&mut *store, &mut model, &names.map(named));
    commit(&mut *store, &mut model, &[(Key::Administrator("a".into()), None), put(a_plan())]);
    assert_holds(&mut *store, &model);
    for key in names.map(|name| named(name).0).into_iter().chain([Key::Plan(OperationId(1))]) {
        assert_eq!(store.get(&key).unwrap().as_ref(), model.get(&key));
    }

    // The later of two writes counts, and deleting nothing is no error.
    let gone = |id| (Key::Event(EventId(id)), None);
    let writes = [event(1, "old"), event(1, "new"), event(2, "brief"), gone(2), gone(3)];
    commit(&mut *store, &mut model, &writes);
    commit(&mut *store, &mut model, &[]);
    let (before, snapshot) = (model.clone(), store.snapshot().unwrap());

    // Beyond one transaction of etcd: by count, by a single record, and by bytes in all.
    for writes in [
        events(10..1300, "many"),
        vec![event(5, "é".repeat(1 << 20))],
        events(6..9, &"x".repeat(600 << 10)),
    ] {
        commit(&mut *store, &mut model, &writes);
        assert!(store.get(&writes[0].0).unwrap() == writes[0].1);
    }
    store = open();
    assert_holds(&mut *store, &model);
    commit(&mut *store, &mut model, &[event(5, "short again"), gone(6), gone(7), gone(8)]);
    assert!(contents(snapshot) == before, "a snapshot has changed");

    let mut random = SmallRng::seed_from_u64(1);
    for round in 0..40 {
        let count = [1, 2, 63, 64, 65, 130][random.random_range(..6_usize)];
        let write = |_| match (random.random_range(0..1400), random.random_range(0..3)) {
            (id, 0) => gone(id),
            (id, _) => event(id, format!("round {round}")),
        };
        commit(&mut *store, &mut model, &(0..count).map(write).collect::<Vec<_>>());
    }
    assert_holds(&mut *open(), &model);
}

fn client(urls: &str, prefix: &str) -> Etcd {
    let (endpoints, prefix) = (urls.split(',').map(String::from).collect(), prefix.into());
    Etcd::new(&EtcdAccess { endpoints, prefix, ca: None, certificate: None, key: None }).unwrap()
}

/// It lasts until the key `leader` is written.
fn term() -> Term {
    Term { fence: Unchanged("leader".into(), Revision::default()), lease: Lease::endless() }
}

#[test]
fn sqlite_conforms() {
    let dir = tempfile::tempdir().unwrap();
    conform(&|| Box::new(Sqlite::open(&dir.path().join("fleet.db")).unwrap()));
}

#[test]
fn etcd_conforms() {
    let cluster = Cluster::start();
    let etcd = client(&cluster.urls(), "/a/");
    conform(&|| Box::new(EtcdStore::open(etcd.clone(), term()).unwrap()));
    let mut neighbour = EtcdStore::open(client(&cluster.urls(), "/a/b/"), term()).unwrap();
    assert_holds(&mut neighbour, &Model::new());
}
