//! A volume moves to another node, and has one owner at every moment.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Command, Stdio};

use kit::{DevFleet, Signal};

use crate::{await_wait, begin, each, fleet, homes, run, stalling};

fn write(fleet: &DevFleet) -> String {
    fleet.get("db.test", "/count?data/count").body
}

fn database() -> DevFleet {
    let fleet = fleet().nodes(2).start();
    let more = format!("volumes.data = \"data\"\nenv.LOCK = {:?}", fleet.path("lock"));
    fleet.apply(&stalling(&fleet, "db", "v1", &more)).ok();
    assert_eq!((homes(&fleet, "db"), write(&fleet)), (vec!["node-1".into()], "1".into()));
    fleet
}

fn sh(dir: &std::path::Path, script: &str) -> String {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(dir);
    kit::Running::start(command).wait().ok().stdout
}

fn volumes(fleet: &DevFleet) -> Vec<String> {
    let listing = &run(fleet, "volume ls --json").ok().json()["volumes"];
    let states = each(listing, "node").into_iter().zip(each(listing, "state"));
    let mut volumes: Vec<_> = states.map(|(node, state)| format!("{node} {state}")).collect();
    volumes.sort();
    volumes
}

#[test]
fn what_is_written_during_the_copy_arrives_and_the_source_is_kept() {
    let fleet = database();
    let source = fleet.path("fleet/node-1/volumes/db/1/data");
    let large: Vec<_> =
        (0..3_000_000_u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    fs::create_dir_all(source.join("deep/empty")).unwrap();
    fs::write(source.join("deep/large \n é"), &large).unwrap();
    fs::write(source.join("doomed"), "x").unwrap();
    fs::set_permissions(source.join("deep"), PermissionsExt::from_mode(0o750)).unwrap();
    symlink("/etc/passwd", source.join("link")).unwrap();
    sh(&source, "echo a >linked; ln linked twin; ln linked parted; truncate -s 1G sparse; echo old >disguised
        setfattr -n user.type -v png linked; setfacl -m u:1234:r linked; mkfifo pipe");
    run(&fleet, "volume migrate db/1 --to edge-1 --yes").exits(1).says("edge-1 is");

    let stall = fleet.write("db.stop", "");
    let migration = begin(&fleet, "volume migrate db/1 --to node-2");
    await_wait(&fleet, "to stop");
    fs::write(source.join("count"), "xx").unwrap();
    fs::remove_file(source.join("doomed")).unwrap();
    sh(
        &source,
        "cp -a parted copy; mv copy parted; touch -r disguised time; echo new >disguised; touch -r time disguised",
    );
    fleet.kill_daemons(&["coordinator", "node-1", "node-2"]);
    fs::remove_file(stall).unwrap();
    fleet.status_once("the coordinator is back", |_| true);
    run(&fleet, &format!("op watch {migration}")).ok().says("node-2 owns it now");

    assert_eq!((homes(&fleet, "db"), write(&fleet)), (vec!["node-2".into()], "3".into()));
    let pid = fleet.get("db.test", "/").word(3).to_owned();
    let target = std::path::PathBuf::from(format!("/proc/{pid}/cwd/data"));
    assert!(fs::read(target.join("deep/large \n é")).unwrap() == large);
    assert_eq!(fs::metadata(target.join("deep")).unwrap().permissions().mode() & 0o777, 0o750);
    assert_eq!(fs::read_link(target.join("link")).unwrap().to_str(), Some("/etc/passwd"));
    assert!(target.join("deep/empty").is_dir() && !target.join("doomed").exists());
    let facts = sh(
        &target,
        "stat -c %h twin parted; stat -c %b sparse; cat disguised; test -p pipe
        getfacl -cn twin | grep 1234; getfattr --only-values -n user.type twin",
    );
    assert_eq!(facts, "2\n1\n0\nnew\nuser:1234:r--\npng");
    assert_eq!(volumes(&fleet), ["node-1 unused", "node-2 in_use"]);
    let count = |place| fs::read_to_string(fleet.path(format!("fleet/{place}/count"))).ok();
    assert_eq!(count("node-2/volumes/db/1/data").as_deref(), Some("xxx"));
    kit::until("the stale copy is out of the way", || !source.exists());
    assert_eq!(count("node-1/volumes/db/1/data.0").as_deref(), Some("xx"));

    // Going back never takes up the stale copy.
    run(&fleet, "volume migrate db/1 --to node-1 --yes").ok();
    assert_eq!(write(&fleet), "4");
    let listing = run(&fleet, "volume ls --json").ok().json();
    for kept in each(&listing["volumes"], "name").into_iter().filter(|it| *it != "db/1/data") {
        run(&fleet, &format!("volume purge {kept} --yes")).ok();
    }
    assert_eq!((volumes(&fleet), write(&fleet)), (vec!["node-1 in_use".into()], "5".into()));
    assert!(!fleet.path("lock.twice").exists());
}

/// Writes to its mapping of a file for each line that it reads, and never syncs it.
const MAPPER: &str = "import mmap, sys
file = open('mapped', 'r+b'); page = mmap.mmap(file.fileno(), 0)
for line in sys.stdin: page[:3] = line.encode()[:3]; print(flush=True)";

#[test]
fn the_last_pass_reads_only_files_that_have_changed_and_no_change_is_hidden_from_it() {
    let fleet = database();
    let source = fleet.path("fleet/node-1/volumes/db/1/data");
    sh(
        &source,
        "mkdir a b; echo new >b/file; for name in still mapped disguised replaced a/file; do echo old >$name; done
        touch -d 2001-01-01 a/file b/file disguised replaced",
    );
    let mut mapper = Command::new("python3");
    mapper.args(["-c", MAPPER]).current_dir(&source).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut mapper = mapper.spawn().unwrap();
    let mut write_mapped = |line: &[u8]| {
        mapper.stdin.as_mut().unwrap().write_all(line).unwrap();
        mapper.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    };
    write_mapped(b"mid\n");
    let age = || fs::metadata(source.join("mapped")).unwrap().modified().unwrap().elapsed();
    // Any file of the last ten seconds counts as changed.
    kit::until("the files are old enough", || age().is_ok_and(|it| it.as_secs() >= 12));

    let stall = fleet.write("db.stop", "");
    let migration = begin(&fleet, "volume migrate db/1 --to node-2");
    await_wait(&fleet, "to stop");
    write_mapped(b"new\n");
    sh(
        &source,
        "echo new >disguised; echo new >other; touch -d 2001-01-01 disguised other; mv other replaced
        mv a c; mv b a",
    );
    sh(&fleet.path("fleet/node-2/volumes/db/1"), "touch -a -d @0 data.*/still");
    fs::remove_file(stall).unwrap();
    run(&fleet, &format!("op watch {migration}")).ok();
    mapper.wait().unwrap();

    let target = fleet.path("fleet/node-2/volumes/db/1/data");
    if ["ext2/ext3\n", "xfs\n", "btrfs\n"].contains(&sh(&target, "stat -fc %T .").as_str()) {
        assert_eq!(sh(&target, "stat -c %X still"), "0\n", "it was read");
    }
    assert_eq!(sh(&target, "cat mapped disguised replaced a/file"), "new\n".repeat(4));
    assert_eq!(sh(&target, "cat still c/file"), "old\n".repeat(2));
    assert_eq!(sh(&target, "date -r disguised +%Y"), "2001\n");
}

#[test]
fn a_failure_resumes_on_the_source_before_the_handover_and_on_the_target_after_it() {
    let mut fleet = database();
    let stall = fleet.write("db.stop", "");
    let migration = begin(&fleet, "volume migrate db/1 --to node-2");
    await_wait(&fleet, "to stop");
    let abort = fleet.spawn(&["op", "abort", &migration, "--yes"]);
    fleet.status_once("it is rolling back", |it| it["operations"][0]["state"] != "running");
    fs::remove_file(stall).unwrap();
    abort.wait();
    fleet.converged();
    assert_eq!((homes(&fleet, "db"), write(&fleet)), (vec!["node-1".into()], "2".into()));
    kit::until("the unfinished copy is gone", || volumes(&fleet) == ["node-1 in_use"]);

    let stall = fleet.write("db.start", "");
    let migration = begin(&fleet, "volume migrate db/1 --to node-2");
    kit::until("it is handed over", || run(&fleet, "events").ok().stdout.contains("owns it now"));
    let abort = fleet.spawn(&["op", "abort", &migration, "--yes"]);
    fleet.status_once("it is rolling back", |it| it["operations"][0]["state"] != "running");
    fs::remove_file(stall).unwrap();
    abort.wait();
    fleet.converged();
    fleet.stop(Signal::SIGTERM).ok();
    fleet.resume();
    assert_eq!((homes(&fleet, "db"), write(&fleet)), (vec!["node-2".into()], "3".into()));
    assert!(!fleet.path("lock.twice").exists());
}

#[test]
fn a_node_reads_only_the_volume_that_it_is_granted_and_only_meanwhile() {
    let fleet = fleet().nodes(3).start();
    fleet.apply(&stalling(&fleet, "db", "v1", "volumes.data = \"data\"")).ok();
    let status = fleet.status();
    let source = crate::node(&status, "node-1");
    let identity =
        transport::pki::identity::Identity::Node(crate::text(&source["id"]).parse().unwrap());
    let may_read = |reader: &str, volume: &str| {
        let member =
            agent::Membership::load(&fleet.path(format!("fleet/{reader}"))).unwrap().unwrap();
        let client = transport::client::Client::new(
            crate::text(&source["address"]),
            &identity,
            &member.credential.current(),
        )
        .unwrap();
        let query = [("volume", volume), ("purpose", "move"), ("abilities", ".")];
        let system = actix::System::new();
        let is_allowed = |request| match system.block_on(client.send(request)) {
            Ok(_) => true,
            Err(problem) if problem.status == 403 => false,
            Err(problem) => panic!("{problem}"),
        };
        let post = |path| client.request(reqwest::Method::POST, path);
        let pass = serde_json::json!({ "volume": volume, "pass": "first" });
        let may_list = is_allowed(post("/v1/volume/pass").json(&pass));
        assert_eq!(is_allowed(post("/v1/volume/read").query(&query)), may_list);
        may_list
    };
    let stall = fleet.write("db.stop", "");
    let migration = begin(&fleet, "volume migrate db/1 --to node-2");
    await_wait(&fleet, "to stop");
    assert!(may_read("node-2", "db/1/data"));
    assert!(!may_read("node-3", "db/1/data") && !may_read("node-2", "db/2/data"));
    fs::remove_file(stall).unwrap();
    run(&fleet, &format!("op watch {migration}")).ok();
    kit::until("the grant is over", || !may_read("node-2", "db/1/data"));
}

#[test]
fn a_folder_is_attached_as_a_new_volume_and_left_as_it_is() {
    let fleet = fleet().nodes(2).start();
    let folder = fleet.write("old disk/count", "xx").parent().unwrap().display().to_string();
    let attach = |from: &str| {
        fleet.run(&["volume", "attach", "db/1/data", "--to", "node-2", "--from", from, "--yes"])
    };
    run(&fleet, "volume attach db/1/data --to edge-1 --from /none --yes")
        .exits(1)
        .says("no worker");
    attach("/no/such/folder").exits(1).says("the host has no folder /no/such/folder");
    kit::until("nothing is left of it", || volumes(&fleet).is_empty());
    attach(&folder).ok();
    attach(&folder).exits(1).says("db/1/data is on node-2");
    fleet.apply(&kit::service("db", "v1", "volumes.data = \"data\"")).ok();
    assert_eq!((homes(&fleet, "db"), write(&fleet)), (vec!["node-2".into()], "3".into()));
    assert_eq!(fs::read_to_string(fleet.path("old disk/count")).unwrap(), "xx");

    run(&fleet, "rm db --yes").ok();
    let theirs =
        format!("project = 'other'\n{}", kit::service("db", "v1", "volumes.data = \"data\""));
    fleet.apply(&theirs).ok().says("db.other is new, and starts empty");
    assert_eq!(write(&fleet), "1");
}
