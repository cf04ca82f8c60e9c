//! `examples/provider/pool.py`, with folders for machines.

use std::fs;

use serde_json::json;
use shared::wire::provider::InstanceState::{Attached, Detached, Terminating};
use tempfile::{TempDir, tempdir};

use crate::support::*;

/// Machines a, b and c. One is on while its folder exists, and cannot stop while that holds a file.
fn pool() -> (Web, TempDir) {
    let dir = tempdir().unwrap();
    let path = |name| dir.path().join(name).to_str().unwrap().to_owned();
    let machine =
        |name| json!({"start": ["mkdir", "-p", path(name)], "stop": ["rm", "-df", path(name)]});
    let machines = json!({"a": machine("a"), "b": machine("b"), "c": machine("c")});
    fs::write(path("pool.json"), machines.to_string()).unwrap();
    let program = repository().join("examples/provider/pool.py");
    (Web::command(&[program.to_str().unwrap(), &path("pool.json"), &path("state.json")]), dir)
}

fn running(dir: &TempDir) -> String {
    ["a", "b", "c"].into_iter().filter(|name| dir.path().join(name).is_dir()).collect()
}

#[tokio::test]
async fn every_action_works_and_can_be_repeated() {
    let (web, dir) = pool();
    web.twice(resize(2)).await;
    assert_eq!(running(&dir), "ab");
    assert_fails(web.call(resize(4)).await, "only 3 machines");

    web.twice(detach("a.1")).await;
    let inventory = web.refresh(&[]).await;
    assert_eq!((inventory.desired, inventory.max), (2, Some(3)));
    assert_eq!((ids_in(&inventory, Detached), running(&dir)), (vec!["a.1"], "abc".into()));

    web.twice(attach("a.1")).await;
    assert_eq!(web.refresh(&[]).await.desired, 3);
    web.twice(pre_drain("a.1")).await;
    web.twice(terminate("a.1", true)).await;
    assert_eq!((web.refresh(&[]).await.desired, running(&dir)), (2, "bc".into()));

    web.twice(terminate("b.1", false)).await;
    web.twice(terminate("a.1", true)).await;
    assert_eq!(running(&dir), "ac", "a late repeat hit the machine's next spell");

    web.twice(detach("c.1")).await;
    web.twice(terminate("c.1", true)).await;
    let inventory = web.refresh(&[]).await;
    assert_eq!((inventory.desired, ids_in(&inventory, Attached)), (2, vec!["a.2", "b.2"]));
    assert_eq!(running(&dir), "ab");
}

#[tokio::test]
async fn a_command_that_fails_is_reported_and_run_again() {
    let (web, dir) = pool();
    let (in_the_way, busy) = (dir.path().join("a"), dir.path().join("a/busy"));
    fs::write(&in_the_way, "").unwrap();
    assert_fails(web.call(resize(2)).await, "cannot start a");
    fs::remove_file(in_the_way).unwrap();
    web.refresh(&[]).await;
    assert_eq!(running(&dir), "ab");

    fs::write(&busy, "").unwrap();
    for _ in 0..2 {
        assert_fails(web.call(terminate("a.1", true)).await, "cannot stop a");
    }
    let inventory = web.refresh(&[]).await;
    assert_eq!((inventory.desired, ids_in(&inventory, Terminating)), (1, vec!["a.1"]));
    fs::remove_file(busy).unwrap();
    assert_eq!((web.refresh(&[]).await.instances.len(), running(&dir)), (1, "b".into()));
}
