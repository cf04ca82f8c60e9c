//! Every disk is lost. The bucket and the password are all that is left.

use std::fs;

use kit::s3::S3;
use kit::{Load, Running};

use super::Hosts;
use crate::real_programs::ledger::{Ledger, acknowledged, rows};
use crate::{BACKUP_PASSWORD, backups_to, run, set_secret};

#[test]
fn the_bucket_and_its_password_bring_back_the_fleet_and_its_rows() {
    let _turn = crate::real_programs::turn();
    let Some((s3, ledger)) = S3::start([127, 0, 0, 1].into()).zip(Ledger::build()) else { return };
    let mut hosts = Hosts::new().start(&["one"]);
    set_secret(&hosts, "s3-id", S3::KEY_ID).ok();
    set_secret(&hosts, "s3-key", S3::SECRET_KEY).ok();
    let file = backups_to(&hosts, &s3.bucket("backups"))
        + "secrets = { AWS_ACCESS_KEY_ID = \"s3-id\", AWS_SECRET_ACCESS_KEY = \"s3-key\" }\n"
        + &ledger.file("8MB", "");
    hosts.apply(&file).ok();
    assert_eq!(hosts.get("web", "/create").status, 200);
    let load = Load::of(&[hosts.proxy()], "web.test", &[("POST", "/add"); 2]);
    load.await_more(100);
    let before = acknowledged(&load.so_far());
    run(&hosts, "volume backup").ok();
    load.await_more(100);
    let ever = acknowledged(&load.finish_without_failures());

    hosts.kill_coordinator();
    hosts.agents.clear();
    for disk in ["fleet", "edge", "one"] {
        fs::remove_dir_all(hosts.path(disk)).unwrap();
    }
    drop(ledger);

    let mut dump = std::process::Command::new("sh");
    let line =
        "restic --no-cache -r \"$0/coordinator\" dump latest /coordinator.tar > coordinator.tar";
    dump.args(["-c", line, &s3.bucket("backups")]).current_dir(hosts.path(""));
    dump.env("RESTIC_PASSWORD", BACKUP_PASSWORD);
    dump.env("AWS_ACCESS_KEY_ID", S3::KEY_ID).env("AWS_SECRET_ACCESS_KEY", S3::SECRET_KEY);
    Running::start(dump).wait().ok();
    run(&hosts, "restore coordinator.tar --state-dir fleet --yes").ok();
    hosts.start_coordinator();
    run(&hosts, "resume --enforce --yes").ok();
    run(&hosts, "node rm edge one --force --yes").ok();
    hosts.join("new-edge", "--edge");
    hosts.join("new-one", "--worker");
    for slot in ["db/1", "redis/1"] {
        run(&hosts, &format!("volume restore {slot} --yes")).ok();
    }
    hosts.converged();

    let stored = rows(&hosts.get("web", "/list").body);
    assert!(stored.is_superset(&before) && stored.is_subset(&ever) && stored != ever);
    assert_eq!(hosts.get("web", "/work_mem").body, "8MB");
    assert_eq!(hosts.get("web", "/add").status, 200);
    // It was running when it was copied.
    run(&hosts, "logs db").ok().says("automatic recovery in progress").says("ready to accept");
    run(&hosts, "volume backup").ok();
    println!(
        "{} rows before the backup, {} in it, {} ever",
        before.len(),
        stored.len(),
        ever.len()
    );
}
