//! Backups of volumes that go wrong, and dumps.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use kit::{DevFleet, Load, Running, Signal, items, service};

use crate::{BACKUP_PASSWORD, Paused, backups_to, finish, fleet, pid, run, set_secret};

fn database(fleet: &DevFleet, more: &str) -> String {
    backups_to(fleet, &fleet.path("repository").display().to_string())
        + &service("db", "v1", &format!("volumes.data = \"data\"\n{more}"))
}

fn restic(fleet: &DevFleet, line: &str) -> Command {
    let mut command = Command::new("restic");
    command.args(["--no-cache", "-r"]).arg(fleet.path("repository/volumes/db/1"));
    command.args(line.split(' ')).env("RESTIC_PASSWORD", BACKUP_PASSWORD);
    command
}

fn latest(fleet: &DevFleet, file: &str) -> String {
    Running::start(restic(fleet, &format!("dump latest {file}"))).wait().ok().stdout
}

#[test]
fn a_wrong_password_a_lock_and_a_repository_out_of_reach_each_give_their_cause() {
    let fleet = fleet().nodes(1).start();
    let file = database(&fleet, "max_freeze = \"20s\"");
    fleet.apply(&file).ok();
    fleet.get("db.test", "/count?data/count");
    run(&fleet, "volume backup").ok();

    set_secret(&fleet, "backup-password", "another").ok();
    run(&fleet, "volume backup db").exits(1).says("the password does not open");
    run(&fleet, "status").ok().says("the password does not open");
    set_secret(&fleet, "backup-password", BACKUP_PASSWORD).ok();

    // It holds a lock for as long as its input is open.
    let mut holder = restic(&fleet, "backup --stdin");
    let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    holder.stdin.as_mut().unwrap().write_all(&[0; 1 << 20]).unwrap();
    run(&fleet, "volume backup db").ok().says("not pruned").says("is locked by");
    kit::signal(holder.id().into(), Signal::SIGKILL);
    holder.wait().unwrap();
    assert!(!run(&fleet, "volume backup db").ok().stdout.contains("locked"));

    let nowhere = format!("rest:http://127.0.0.1:{}", fleet.ports.first + 19);
    fleet.apply(&file.replace(fleet.path("repository").to_str().unwrap(), &nowhere)).ok();
    run(&fleet, "volume backup db").exits(1).says("connection refused");
    assert_eq!(latest(&fleet, "/data/count"), "x");
}

#[test]
fn the_keeper_ends_a_freeze_while_the_agent_hangs_and_no_request_fails() {
    let tools = tempfile::tempdir().unwrap();
    let path = format!("{}:{}", tools.path().display(), std::env::var("PATH").unwrap());
    let fleet = fleet().nodes(1).env("PATH", &path).start();
    fleet.apply(&database(&fleet, "max_freeze = \"2s\"")).ok();
    let (replica, stall) = (pid(&fleet.replicas("db")[0]), fleet.path("stall"));
    // The pass under the freeze does not end by itself.
    let script = format!(
        "#!/bin/sh\nif grep -Eq '^State:.T|freez|refrig' /proc/{replica}/status /proc/{replica}/wchan; then\n\
         touch {stall:?}; while [ -e {stall:?} ]; do sleep 0.05; done; fi\nexec /bin/cp \"$@\"\n"
    );
    fs::write(tools.path().join("draft"), script).unwrap();
    fs::set_permissions(tools.path().join("draft"), PermissionsExt::from_mode(0o755)).unwrap();
    let load = Load::of(&fleet.proxies(), "db.test", &[("POST", "/count?data/count")]);
    run(&fleet, "volume backup");
    fs::rename(tools.path().join("draft"), tools.path().join("cp")).unwrap();
    let count = || items(&run(&fleet, "volume backups db --json").ok().json()["backups"]).len();
    let before = count();

    let backup = fleet.spawn(&["volume", "backup", "db"]);
    kit::until("the replica is frozen", || stall.exists());
    let agent = Paused::new(fleet.daemon_pid("node-1"));
    load.await_more(20);
    drop(agent);
    fs::remove_file(stall).unwrap();
    backup.wait().exits(1).says("could not be copied within the `max_freeze` of 2s");
    assert_eq!(count(), before);
    finish(load);
}

#[test]
fn a_dump_is_stored_only_if_its_command_succeeds() {
    let fleet = fleet().nodes(1).start();
    fleet
        .apply(&database(
            &fleet,
            "backup.command = [\"sh\", \"-c\", \"echo rows; test $0 = $PORT && cat data/count\", \"${PORT}\"]",
        ))
        .ok();
    run(&fleet, "volume backup db").exits(1).says("exited with status 1");
    assert_eq!(items(&run(&fleet, "volume backups db --json").ok().json()["backups"]).len(), 0);
    fleet.get("db.test", "/count?data/count");
    run(&fleet, "volume backup db").ok();
    assert_eq!(latest(&fleet, "/dump"), "rows\nx");
    run(&fleet, "volume restore db/1 --yes").exits(2).says("only the program can load");
}
