//! Applications on real databases, which are restarted and moved under writes.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use kit::Load;

use super::ledger::{Ledger, PASSWORD, acknowledged, rows};
use super::{GUNICORN, program, turn};
use crate::{backups_to, fleet, homes, run};

#[test]
fn django_fails_no_request_while_postgresql_and_redis_are_changed_moved_and_backed_up() {
    let _turn = turn();
    let Some(ledger) = Ledger::build() else { return };
    let fleet = fleet().nodes(3).start();
    let backups = backups_to(&fleet, fleet.path("repository").to_str().unwrap());
    let file = |work_mem| backups.clone() + &ledger.file(work_mem, "standby = 1");
    fleet.apply(&file("4MB")).ok();
    assert_eq!(fleet.get("web.test", "/create").status, 200);

    let address = fleet.get("web.test", "/address");
    let mut psql = Command::new("psql");
    psql.args(["-At", "-U", "postgres", "-h", address.word(0), "-p", address.word(1)]);
    let psql = psql.env("PGPASSWORD", PASSWORD).stdin(Stdio::piped()).stdout(Stdio::piped());
    let (mut idle, mut answer) = (psql.spawn().unwrap(), String::new());
    idle.stdin.as_mut().unwrap().write_all(b"SELECT 'here';\n").unwrap();
    BufReader::new(idle.stdout.as_mut().unwrap()).read_line(&mut answer).unwrap();
    assert_eq!(answer, "here\n");

    let load = Load::of(&fleet.proxies(), "web.test", &[("POST", "/add"); 4]);
    let drain = format!("node drain {} --move-volumes --yes", homes(&fleet, "db")[0]);
    let changes: [&dyn Fn() -> kit::Run; 3] =
        [&|| fleet.apply(&file("8MB")), &|| run(&fleet, "restart redis --yes"), &|| {
            run(&fleet, &drain)
        }];
    for change in changes {
        load.await_more(50);
        let done = change().ok().says(" 0 failed");
        println!("{}", done.stdout.lines().last().unwrap());
    }
    run(&fleet, "volume backup").ok();
    let tally = load.finish_without_failures();
    assert_eq!(fleet.get("web.test", "/work_mem").body, "8MB");
    let stored = rows(&fleet.get("web.test", "/list").body);
    assert_eq!(stored, acknowledged(&tally));
    assert_eq!(stored.len() as u64, tally.sent);
    println!("{} rows were acknowledged, and all are stored", tally.sent);
    idle.wait().unwrap();
}

/// `make endurance` makes it a hundred.
#[test]
fn a_sqlite_application_takes_update_after_update_with_no_write_failed_or_doubled() {
    let _turn = turn();
    let hundreds = std::env::var("TIDEWALL_HUNDREDS").map_or(1, |it| it.parse().unwrap());
    let fleet = fleet().nodes(1).start();
    let command = [GUNICORN, "--bind", "${HOST}:${PORT}", "notes"];
    let more = "route = \"notes.test\"\nhealth = \"/\"\nvolumes.data = \"data\"";
    let update =
        |version: u32| fleet.apply(&program("notes", &command, &version.to_string(), more)).ok();
    update(0);
    let load = Load::of(&fleet.proxies(), "notes.test", &[("POST", "/"); 3]);
    for version in 1..=10 * hundreds {
        load.await_more(5);
        update(version);
    }
    let tally = load.finish_without_failures();
    assert_eq!(fleet.get("notes.test", "/").body, tally.sent.to_string());
    println!("{} updates under {} writes", 10 * hundreds, tally.sent);
}
