//! The `command` provider's side of the protocol.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use shared::spec::group::MAX_INSTANCES;
use shared::wire::provider::Inventory;
use tempfile::NamedTempFile;

use crate::support::*;

/// The script finds a scratch file's path in `$0`.
fn script(text: &str) -> (Web, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    (Web::command(&["sh", "-c", text, file.path().to_str().unwrap()]), file)
}

async fn printing(output: &str) -> Result<Inventory, String> {
    let (web, file) = script(r#"cat "$0""#);
    fs::write(&file, output).unwrap();
    web.try_refresh(&[]).await
}

fn listing(ids: impl Iterator<Item = usize>) -> String {
    let instances: Vec<_> = ids.map(|n| format!(r#"{{"id":"m{n}"}}"#)).collect();
    format!(r#"{{"desired":1,"instances":[{}]}}"#, instances.join(","))
}

fn pid_in(file: &NamedTempFile) -> Option<i32> {
    fs::read_to_string(file).unwrap().strip_suffix('\n')?.parse().ok()
}

fn is_running(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[tokio::test]
async fn each_request_is_one_line_of_json() {
    let (web, file) = script(r#"cat >>"$0"; echo '{"desired":2,"instances":[]}'"#);
    assert_eq!(web.refresh(&["a"]).await.desired, 2);
    web.call(terminate("a", true)).await.unwrap();
    assert_eq!(
        Vec::from_iter(fs::read_to_string(&file).unwrap().lines()),
        [
            r#"{"version":1,"group":"web","action":"refresh","known":["a"]}"#,
            r#"{"version":1,"group":"web","action":"terminate","instance":"a","shrink":true}"#,
        ]
    );
}

#[tokio::test]
async fn a_failure_shows_the_status_and_the_last_lines() {
    let (web, _file) = script(r"seq 100000 >&2; printf '\033[31mred\n' >&2; exit 3");
    let message = assert_fails(web.call(resize(1)).await, "(exit status: 3): 99992 | ");
    assert!(message.ends_with(r"100000 | \u{1b}[31mred"), "{message}");
    assert_fails(script("kill -9 $$").0.call(resize(1)).await, "SIGKILL");
    assert_fails(Web::command(&["/no/such"]).call(resize(1)).await, "cannot run /no/such");
}

#[tokio::test]
async fn an_inventory_is_checked() {
    let full = format!("\u{feff}{}", listing(0..MAX_INSTANCES));
    assert_eq!(printing(&full).await.unwrap().instances.len(), MAX_INSTANCES);
    assert_fails(printing(&listing(0..=MAX_INSTANCES)).await, "the limit is 10000");
    assert_fails(printing(&listing([1, 2, 1].into_iter())).await, "lists m1 twice");
    assert_fails(printing("{\n \"desired\": x").await, "at line 2 column 13");
    assert_fails(printing(r#"{"desired":1}"#).await, "missing field `instances`");
    assert_fails(
        printing(r#"{"desired":1,"min":2,"max":1,"instances":[]}"#).await,
        "above its max",
    );
    assert_fails(printing("\n").await, "output is empty");
    assert_fails(Web::command(&["yes"]).try_refresh(&[]).await, "more than 16 MiB");
}

#[tokio::test]
async fn a_program_need_not_read_a_long_request() {
    let known = vec!["an-instance-id"; 50_000];
    let web = Web::command(&["echo", r#"{"desired":4,"instances":[]}"#]);
    assert_eq!(web.refresh(&known).await.desired, 4);
}

#[tokio::test]
async fn dropping_a_call_kills_the_whole_process_group() {
    let (web, file) = script(r#"sleep 120 & echo $! >"$0"; wait"#);
    let grandchild = tokio::select! {
        ended = web.call(resize(1)) => panic!("{ended:?}"),
        pid = wait_for(|| pid_in(&file)) => pid,
    };
    wait_for(|| (!is_running(grandchild)).then_some(())).await;
}

#[tokio::test]
async fn what_a_program_leaves_running_neither_holds_up_the_call_nor_is_killed() {
    let (web, file) = script(r#"sleep 120 & echo $! >"$0"; echo '{"desired":1,"instances":[]}'"#);
    let inventory = web.try_refresh(&[]).await;
    let left = pid_in(&file).unwrap();
    assert!(is_running(left));
    kill(Pid::from_raw(left), Signal::SIGKILL).unwrap();
    assert_eq!(inventory.unwrap().desired, 1);
}
