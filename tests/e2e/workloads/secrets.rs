//! A secret's value reaches the replicas that name it, and nothing else.

use std::path::{Path, PathBuf};

use kit::{DevFleet, Load, service};

use super::{set_secret, shell};
use crate::daemon::{Daemon, Proof, filled_in, routes_in};
use crate::{each, finish, fleet, homes, run};

const VALUES: [&str; 2] = ["first-Zq81xWv0-value", "second-Lm42kPd7-value"];

/// As it is, in hex, as a JSON array of bytes, and in Base64 at each alignment.
fn spellings(value: &str) -> Vec<String> {
    use base64::prelude::{BASE64_STANDARD, Engine};
    let bytes = || value.bytes();
    let hex = bytes().map(|byte| format!("{byte:02x}")).collect();
    let array = bytes().map(|byte| byte.to_string()).collect::<Vec<_>>().join(",");
    let base64 = (0..3).map(|skip| BASE64_STANDARD.encode(&value[skip..skip + 15]));
    [value.into(), hex, array].into_iter().chain(base64).collect()
}

fn holds_a_value(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    VALUES.iter().flat_map(|value| spellings(value)).any(|spelling| text.contains(&spelling))
}

fn files_with_a_value(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flatten().flat_map(|it| files_with_a_value(&it.path())).collect(),
        Err(_) if path.is_file() && holds_a_value(&std::fs::read(path).unwrap_or_default()) => {
            vec![path.into()]
        }
        Err(_) => Vec::new(),
    }
}

fn outputs_of_every_command(fleet: &DevFleet) -> Vec<String> {
    let commands = [
        "status",
        "events",
        "audit",
        "secret ls",
        "op ls",
        "op watch 1",
        "why web",
        "history web",
        "logs web",
        "job ls",
        "job runs",
        "proxy config",
        "plan",
        "restart web --dry-run",
        "rollback web --dry-run",
        "secret rm KEY --dry-run",
        "node drain node-1 --dry-run",
    ];
    let both = commands.iter().flat_map(|line| [line.to_string(), format!("{line} --json")]);
    both.map(|line| format!("{:?}", run(fleet, &line))).collect()
}

#[test]
fn no_output_log_or_stored_file_of_the_coordinator_holds_a_value() {
    let fleet = fleet().nodes(2).start();
    let more = "secrets = [\"KEY\"]\nenv.URL = \"db://app:${KEY}@db\"\n\
                files.\"conf/key\" = { secret = \"KEY\" }";
    let job = format!("[job.tell]\nsecrets.T = \"KEY\"\ncommand = {}\n", shell("echo $T; exit 1"));
    let file = service("web", "v1", more) + &job;
    let mut runs = vec![set_secret(&fleet, "KEY", VALUES[0]).ok(), fleet.apply(&file).ok()];
    assert_eq!(fleet.get("web.test", "/env?URL").body, format!("db://app:{}@db", VALUES[0]));

    let load = Load::mixed(&fleet.proxies(), "web.test", "/slow?100");
    runs.push(set_secret(&fleet, "KEY", VALUES[1]).ok().says("web"));
    assert_eq!(fleet.get("web.test", "/env?KEY").body, VALUES[1]);
    assert_eq!(fleet.get("web.test", "/read?conf/key").body.trim(), VALUES[1]);
    // Programs print their secrets, and their last output goes into events and results.
    fleet.get("web.test", "/print?KEY");
    runs.push(
        fleet.apply(&format!("{}env.CRASH = \"${{KEY}}\"", service("web", "v2", more))).exits(1),
    );
    finish(load);
    assert_eq!(homes(&fleet, "web"), ["node-1"]);
    let holders = |name: &str| files_with_a_value(&fleet.path("fleet").join(name));
    assert!(!holders("node-1").is_empty(), "the control");
    assert_eq!([holders("node-2"), holders("edge-1")].concat(), [] as [PathBuf; 0]);
    runs.push(run(&fleet, "run tell").exits(1));
    fleet.write("fleet.toml", file.replace("v1", "v3"));
    runs.extend(["plan --out kept/plan", "backup kept/backup --plain"].map(|line| {
        fleet.write("kept/empty", "");
        run(&fleet, line).ok()
    }));

    let mut outputs = outputs_of_every_command(&fleet);
    outputs.extend(runs.iter().map(|run| format!("{run:?}")));
    let (coordinator, admin) = (Daemon::coordinator(&fleet), Proof::admin(&fleet));
    let document = coordinator::openapi();
    let routes = routes_in(&document);
    let readable = routes.iter().filter(|(route, _)| route.starts_with("GET"));
    let answers = readable.map(|(route, _)| coordinator.request(&filled_in(route), &admin, ""));
    outputs.extend(answers.map(|answer| answer.unwrap().body));
    let logs = fleet.daemons().into_iter().map(|name| format!("fleet/{name}/output.log"));
    outputs.extend(logs.map(|log| std::fs::read_to_string(fleet.path(log)).unwrap()));
    outputs.retain(|output| holds_a_value(output.as_bytes()));
    assert_eq!(outputs, [] as [String; 0]);
    let stored = [holders("coordinator"), files_with_a_value(&fleet.path("kept"))];
    assert_eq!(stored.concat(), [] as [PathBuf; 0]);
}

#[test]
fn mistakes_are_refused_while_the_old_version_serves() {
    let fleet = fleet().nodes(1).start();
    set_secret(&fleet, "API_KEY", VALUES[0]).ok();
    fleet.write("app.env", "\u{feff}# Windows\r\nMODE=\"a b\"\r\nVERSION=lost\r\n");
    let web = |more: &str| service("web", "v1", &format!("env_file = \"app.env\"\n{more}"));
    fleet.apply(&web("secrets = [\"API_KEY\"]")).ok();
    assert_eq!(
        ["MODE", "VERSION"].map(|it| fleet.get("web.test", &format!("/env?{it}")).body),
        ["a b", "v1"]
    );
    let (load, pids) =
        (Load::of(&fleet.proxies(), "web.test", &[("GET", "/")]), fleet.workload_pids());

    let unknown = fleet.apply(&web("secrets = [\"API_KYE\"]")).exits(1);
    unknown.says("API_KYE, which does not exist (the nearest is API_KEY)");
    fleet.apply(&web("uses = [\"db\"]")).exits(1).says("web uses db, which is not a service");
    fleet.apply(&web("files.conf = \"none.conf\"")).exits(2).says("none.conf");
    set_secret(&fleet, "API_KEY", "").exits(2).says("empty");
    set_secret(&fleet, "API_KEY", &"x".repeat(70_000)).exits(2).says("over the limit of 64KiB");
    set_secret(&fleet, "API_KEY", VALUES[0]).ok().says("No changes");
    run(&fleet, "secret rm API_KEY --yes").exits(1).says("API_KEY is used by web");
    assert_eq!(fleet.workload_pids(), pids);

    fleet.apply(&web("")).ok();
    finish(load);
    assert_eq!(each(&run(&fleet, "secret ls --json").ok().json()["secrets"], "name"), ["API_KEY"]);
    run(&fleet, "secret rm API_KEY --yes").ok();
    assert!(each(&run(&fleet, "secret ls --json").ok().json()["secrets"], "name").is_empty());
}

#[test]
fn a_value_that_breaks_its_service_is_taken_back() {
    let fleet = fleet().nodes(1).start();
    let gate = fleet.write("open", "");
    set_secret(&fleet, "GATE", gate.to_str().unwrap()).ok();
    fleet.apply(&service("web", "v1", "secrets = [\"GATE\"]\nupdate.deadline = \"3s\"")).ok();
    set_secret(&fleet, "GATE", "/no/such/gate").exits(1).says("answered 503");
    run(&fleet, "restart web --yes").ok();
    assert_eq!(Path::new(&fleet.get("web.test", "/env?GATE").body), gate);
}

#[test]
fn a_wrong_value_is_rolled_back_by_itself_and_code_takes_none_along() {
    let fleet = fleet().nodes(1).start();
    let serves =
        || (fleet.get("web.test", "/").word(0).to_owned(), fleet.get("web.test", "/env?KEY").body);
    set_secret(&fleet, "KEY", "revoked").ok();
    run(&fleet, "secret rollback KEY --yes").exits(1).says("no earlier value");
    fleet.apply(&service("web", "v1", "secrets = 'KEY'")).ok();
    set_secret(&fleet, "KEY", "good").ok();
    fleet.apply(&service("web", "v2", "secrets = 'KEY'")).ok();
    set_secret(&fleet, "KEY", "typo").ok();

    run(&fleet, "rollback web --yes").exits(1).says("tidewall secret rollback KEY");
    run(&fleet, "secret rollback KEY --yes").ok();
    assert_eq!(serves(), ("v2".into(), "good".into()));
    run(&fleet, "rollback web --yes").ok();
    assert_eq!(serves(), ("v1".into(), "good".into()));
}

#[test]
fn a_value_that_would_break_a_url_needs_the_filter() {
    let fleet = fleet().nodes(1).start();
    let web = |filter| {
        service("web", "v1", &format!("secrets = 'KEY'\nenv.URL = 'db://app:${{KEY{filter}}}@db'"))
    };
    set_secret(&fleet, "KEY", "plain").ok();
    fleet.apply(&web("")).ok();
    set_secret(&fleet, "KEY", "a/b@c").exits(1).says("would break the URL in URL of web");
    fleet.apply(&web("|uri")).exits(2).says("the only one is `url`");
    fleet.apply(&web("|url")).ok();
    set_secret(&fleet, "KEY", "a/b@c").ok();
    assert_eq!(fleet.get("web.test", "/env?URL").body, "db://app:a%2Fb%40c@db");
    fleet.apply(&web("")).exits(1).says("|url");
}

#[test]
fn the_values_of_an_env_file_reach_the_replica_and_no_plan_history_or_store() {
    let fleet = fleet().nodes(1).start();
    fleet.write("fleet.toml", service("web", "v1", "env_file = 'app.env'\nenv.BOTH = '<${KEY}>'"));
    let mut outputs = Vec::new();
    for value in VALUES {
        fleet.write("app.env", format!("KEY={value}\n"));
        outputs.push(format!("{:?}", run(&fleet, "plan --out saved").ok().says("env.KEY")));
        outputs.push(std::fs::read_to_string(fleet.path("saved")).unwrap());
        run(&fleet, "apply saved --yes").ok();
        assert_eq!(fleet.get("web.test", "/env?BOTH").body, format!("<{value}>"));
        run(&fleet, "plan").ok().says("No changes");
    }
    outputs.extend(outputs_of_every_command(&fleet));
    outputs.retain(|output| holds_a_value(output.as_bytes()));
    assert_eq!(outputs, [] as [String; 0]);
    assert_eq!(files_with_a_value(&fleet.path("fleet/coordinator")), [] as [PathBuf; 0]);
}

#[test]
fn an_env_files_secrets_reach_no_log_command_line_or_artifact() {
    let fleet = fleet().nodes(1).proxies(0).start();
    fleet.write("app/.env", "DB_PASSWORD=hunter2-is-long\nMODE=verbose\n");
    fleet.write("app/page", "");
    let script = super::shell("echo $DB_PASSWORD $MODE $(ls -A); exec sleep 600");
    let table = |name: &str, command: &str, more: &str| {
        format!(
            "[service.{name}]\ncommand = {command}\nartifact = 'app'\nport = false\nhealth.min_uptime = '0s'\n{more}\n"
        )
    };
    // The folder is packed for the first before the second names the file.
    fleet.apply(&(table("a", &script, "") + &table("b", &script, "env_file = 'app/.env'"))).ok();
    for (name, end) in [("a", " page\n"), ("b", " verbose page\n")] {
        let log = kit::eventually("it has printed", || {
            Some(run(&fleet, &format!("logs {name}")).ok().stdout)
                .filter(|it| it.ends_with(end))
                .ok_or(name)
        });
        assert!(!log.contains("hunter2") && !log.contains(".env"), "{log}");
    }
    fleet
        .apply(&table("b", "['echo', '${MODE}', '${DB_PASSWORD}']", "env_file = 'app/.env'"))
        .exits(2)
        .says("DB_PASSWORD looks secret");
}
