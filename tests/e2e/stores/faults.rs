//! The store in etcd, when calls are lost, its leader is replaced, or etcd runs out of room.

use coordinator::lease::LeaseEnd;
use coordinator::store::{EtcdStore, Store};
use kit::etcd::Cluster;

use super::link::{Fate, Link};
use super::{Model, apply, assert_holds, client, commit, event, events, term};

fn open(url: &str, prefix: &str) -> EtcdStore {
    EtcdStore::open(client(url, prefix), term()).unwrap()
}

#[test]
fn a_large_commit_that_is_cut_off_anywhere_is_whole_or_absent() {
    let cluster = Cluster::of(1, &[]);
    // The journal takes two transactions, and the second is the one that counts.
    let writes = [events(0..100, "new"), vec![event(100, "x".repeat(1100 << 10))]].concat();
    for cut_at in 0.. {
        let (prefix, mut model) = (format!("/{cut_at}/"), Model::new());
        commit(&mut open(&cluster.urls(), &prefix), &mut model, &events(50..110, "old"));
        let term = term();
        let lease = term.lease.clone();
        let link = Link::to(&cluster.url(0), move |number| {
            if number < cut_at {
                return Fate::Delivered;
            }
            lease.end(LeaseEnd::Expired);
            Fate::Lost
        });
        let committed =
            EtcdStore::open(client(&link.url(), &prefix), term).unwrap().commit(&writes);
        assert_eq!(committed.is_ok(), cut_at >= 2, "cut at {cut_at}: {committed:?}");
        if committed.is_ok() {
            apply(&mut model, &writes);
        }
        let mut next = open(&cluster.urls(), &prefix);
        assert!(next.get(&writes[100].0).unwrap().as_ref() == model.get(&writes[100].0));
        assert!(super::model_of(next.load().unwrap()) == model, "cut at {cut_at}");
        commit(&mut next, &mut model, &[event(99, "later"), event(100, "small")]);
        let was_cut = link.deliver_late() > 0;
        assert_holds(&mut open(&cluster.urls(), &prefix), &model);
        let left = cluster.control(&["get", "--prefix", "--keys-only", &prefix]).ok().stdout;
        assert!(!left.contains("journal") && !left.contains("#00001"), "{left}");
        if !was_cut {
            assert!(cut_at > 4, "it took only {cut_at} transactions");
            break;
        }
    }
}

#[test]
fn the_end_of_a_journal_that_comes_after_its_leader_gave_up_finds_the_rest() {
    let (cluster, term) = (Cluster::of(1, &[]), term());
    let writes = [events(0..100, "new"), vec![event(100, "x".repeat(1100 << 10))]].concat();
    let lease = term.lease.clone();
    let link = Link::to(&cluster.url(0), move |number| {
        if number != 1 {
            return Fate::Delivered;
        }
        lease.end(LeaseEnd::Expired);
        Fate::Lost
    });
    EtcdStore::open(client(&link.url(), "/"), term).unwrap().commit(&writes).unwrap_err();
    assert_eq!(link.deliver_late(), 1);
    let mut model = Model::new();
    apply(&mut model, &writes);
    assert!(super::model_of(open(&cluster.urls(), "/").load().unwrap()) == model);
}

#[test]
fn a_commit_without_an_answer_takes_effect_once() {
    let cluster = Cluster::of(1, &[]);
    let link = Link::to(&cluster.url(0), |number| match number % 3 {
        0 => Fate::Lost,
        1 => Fate::AnswerLost,
        _ => Fate::Delivered,
    });
    let (mut store, mut model) = (open(&link.url(), "/"), Model::new());
    for writes in [events(0..1, "first"), events(0..100, "second"), events(0..2, "third")] {
        commit(&mut store, &mut model, &writes);
    }
    assert_eq!(3 * link.deliver_late(), link.count());
    assert_holds(&mut store, &model);
}

#[test]
fn a_leader_that_does_not_know_it_is_deposed_writes_nothing() {
    let cluster = Cluster::of(1, &[]);
    for (prefix, writes) in [("/small/", events(0..1, "late")), ("/large/", events(0..100, "late"))]
    {
        let (term, mut model) = (term(), Model::new());
        let mut store = EtcdStore::open(client(&cluster.urls(), prefix), term.clone()).unwrap();
        commit(&mut store, &mut model, &events(0..2, "in time"));
        cluster.control(&["put", &format!("{prefix}leader"), "another"]).ok();
        let error = store.commit(&writes).unwrap_err();
        assert_eq!(error.to_string(), "another coordinator has been elected");
        assert!(term.lease.ending().is_some());
        assert_holds(&mut open(&cluster.urls(), prefix), &model);
    }
}

#[test]
fn history_is_compacted_and_a_full_etcd_loses_nothing() {
    let cluster = Cluster::of(1, &["--quota-backend-bytes=16000000", "--backend-batch-limit=1"]);
    let (mut store, mut model) = (open(&cluster.urls(), "/"), Model::new());
    let bulky = |id: u64, round: u64| [event(id, format!("{round}{}", "x".repeat(500 << 10)))];
    for round in 0..48 {
        commit(&mut store, &mut model, &bulky(0, round));
    }

    let error = (1..100).find_map(|id| {
        let writes = bulky(id, 0);
        store.commit(&writes).map(|()| apply(&mut model, &writes)).err()
    });
    assert!(error.unwrap().to_string().contains("over its space quota"));
    assert!(store.commit(&events(0..100, "refused too")).is_err());
    assert!(super::model_of(store.load().unwrap()) == model);

    cluster.control(&["defrag", "--cluster"]).ok();
    cluster.control(&["alarm", "disarm"]).ok();
    let deletions: Vec<_> = model.keys().map(|key| (key.clone(), None)).collect();
    commit(&mut store, &mut model, &deletions);
    assert_holds(&mut store, &model);
}

#[test]
fn a_store_from_a_newer_version_is_refused_untouched() {
    let cluster = Cluster::of(1, &[]);
    cluster.control(&["put", "/head", r#"{"format": 2}"#]).ok();
    cluster.control(&["put", "/journal#00000", "theirs"]).ok();
    let error = EtcdStore::open(client(&cluster.urls(), "/"), term()).err().unwrap();
    assert!(error.to_string().contains("format 2, from a newer Tidewall"), "{error}");
    cluster.control(&["get", "/journal#00000"]).ok().says("theirs");
}
