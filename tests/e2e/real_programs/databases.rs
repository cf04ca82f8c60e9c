//! Applications on real databases, which are restarted and moved under writes.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use kit::docker::{self, Image};
use kit::{Load, Running, repository};

use super::{GUNICORN, program, turn};
use crate::{fleet, homes, run};

const PASSWORD: &str = "only-for-a-test";

#[test]
fn django_fails_no_request_while_postgresql_and_redis_are_changed_and_moved() {
    if !docker::is_available() {
        return;
    }
    let _turn = turn();
    let images = docker::unique("django");
    let mut build = Command::new(repository().join("examples/stack/build-images"));
    build.arg(&images);
    Running::start(build).wait().ok();
    let _images = ["app", "postgres", "redis"].map(|it| Image::named(format!("{images}-{it}")));
    let fleet = fleet().nodes(3).start();
    let command = [GUNICORN, "--bind", "${HOST}:${PORT}", "--threads", "4", "ledger"];
    let web = format!(
        "route = \"web.test\"\nhealth = \"/healthz\"\nreplicas = 2\nuses = [\"db\", \"redis\"]\n\
         restart_with = [\"db\"]\nenv.DB_PASSWORD = {PASSWORD:?}\nqueue = \"80s\""
    );
    let file = |work_mem: &str| {
        format!(
            "[service.db]\nimage.local = \"{images}-postgres\"\nvolumes.data = \"/var/lib/postgresql/data\"\n\
             env.POSTGRES_PASSWORD = {PASSWORD:?}\ncommand = [\"start-postgres\", \"-c\", \"work_mem={work_mem}\"]\n\
             health.command = [\"pg_isready\", \"--host\", \"127.0.0.1\"]\nqueue = \"80s\"\n\
             [service.redis]\nimage.local = \"{images}-redis\"\nvolumes.data = \"/data\"\nqueue = \"80s\"\n\
             command = [\"redis-server\", \"--protected-mode\", \"no\"]\n{}",
            program("web", &command, "v1", &web)
        )
    };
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
    let tally = load.finish_without_failures();
    assert_eq!(fleet.get("web.test", "/work_mem").body, "8MB");
    let listing = fleet.get("web.test", "/list").body;
    let stored: BTreeSet<_> = listing.lines().collect();
    assert_eq!(stored, tally.versions.keys().map(String::as_str).collect());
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
