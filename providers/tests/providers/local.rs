//! The `local` provider, with the test in the part of `tidewall dev`.

use std::path::Path;
use std::time::SystemTime;

use files::disk::{self, Survives};
use shared::wire::provider::InstanceState::{Attached, Detached, Terminating};
use tempfile::{TempDir, tempdir};
use tidewall_providers::local::{HOSTS_FILE, Host, ORDERS_FILE, Orders};
use tidewall_providers::{Settings, open};

use crate::support::*;

fn list_hosts(dir: &Path, names: &[&str]) {
    let host =
        |name: &&str| Host { name: name.parse().unwrap(), launched_at: SystemTime::now().into() };
    let hosts: Vec<_> = names.iter().map(host).collect();
    disk::save(&dir.join(HOSTS_FILE), &hosts, Survives::Crash).unwrap();
}

fn three_hosts() -> (Web, TempDir) {
    let dir = tempdir().unwrap();
    let orders = Orders { desired: 3, ..Orders::default() };
    disk::save(&dir.path().join(ORDERS_FILE), &orders, Survives::Crash).unwrap();
    list_hosts(dir.path(), &["a", "b", "c"]);
    (Web::new(open(&Settings::Local { dir: dir.path().into() }).unwrap()), dir)
}

#[tokio::test]
async fn repeats_change_nothing() {
    let (web, dir) = three_hosts();
    web.twice(detach("a")).await;
    let inventory = web.refresh(&[]).await;
    assert_eq!((inventory.desired, ids_in(&inventory, Detached)), (3, vec!["a"]));
    web.twice(attach("a")).await;
    assert_eq!(web.refresh(&[]).await.desired, 4);

    web.twice(terminate("a", true)).await;
    web.twice(detach("b")).await;
    web.twice(terminate("b", true)).await;
    let inventory = web.refresh(&[]).await;
    assert_eq!((inventory.desired, ids_in(&inventory, Terminating)), (3, vec!["a", "b"]));
    assert_eq!(ids_in(&inventory, Attached), ["c"]);

    list_hosts(dir.path(), &["c"]);
    web.twice(terminate("a", true)).await;
    let orders = disk::load(&dir.path().join(ORDERS_FILE)).unwrap();
    assert_eq!(orders, Some(Orders { desired: 3, ..Orders::default() }));
}

#[tokio::test]
async fn impossible_calls_are_refused() {
    let (web, dir) = three_hosts();
    assert_fails(web.call(resize(2)).await, "fewer than the 3 hosts");
    assert_fails(web.call(resize(49)).await, "at most 48");
    assert_fails(web.call(attach("z")).await, "has been terminated");
    web.twice(resize(48)).await;
    web.twice(detach("a")).await;
    assert_fails(web.call(attach("a")).await, "at most 48");
    std::fs::remove_file(dir.path().join(ORDERS_FILE)).unwrap();
    assert_fails(web.try_refresh(&[]).await, "group-orders.json is missing");
}
