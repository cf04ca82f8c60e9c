//! One file for several environments, which share nothing.

use kit::{DevFleet, Run, service};

use crate::{each, fleet, run};

fn file(project: &str) -> String {
    let db = "route = []\nvolumes.data = \"data\"";
    let web = format!(
        "route = \"{project}.test\"\nuses = \"db\"\nsecrets = [\"KEY\"]\nenv_file = \"web.env\""
    );
    format!("project = \"{project}\"\n") + &service("db", project, db) + &service("web", "v1", &web)
}

fn set_key(fleet: &DevFleet, value: &str, flags: &str) -> Run {
    fleet.write("value", value);
    run(fleet, &format!("secret set KEY --file value --yes{flags}"))
}

#[test]
fn two_projects_have_their_own_services_data_secrets_and_tokens() {
    let fleet = fleet().nodes(1).start();
    let get = |project: &str, path| fleet.get(&format!("{project}.test"), path).word(0).to_owned();
    fleet.write("web.env", "SEALED=opened\n");
    set_key(&fleet, "of-live", " --project live").ok();
    fleet.apply(&file("live")).ok();
    let token = run(&fleet, "token create --role deploy --name ci --service web").ok().stdout;
    fleet.apply(&file("trial")).exits(1).says("`tidewall secret set KEY --project trial` makes it");
    set_key(&fleet, "of-trial", " --project trial").ok();
    fleet.apply(&file("trial")).ok().says("db.trial is new, and starts empty");

    for project in ["live", "trial"] {
        assert_eq!(get(project, "/call?DB/"), project);
        assert_eq!(get(project, "/env?KEY"), format!("of-{project}"));
        assert_eq!(get(project, "/env?SEALED"), "opened");
        assert_eq!(get(project, "/env?TIDEWALL_SERVICE"), "web");
        assert_eq!(run(&fleet, &format!("exec db.{project} -- ls data")).ok().stdout, "");
        run(&fleet, &format!("exec db.{project} -- touch data/mark")).ok();
        fleet.apply(&file(project)).ok().says("No changes");
    }
    let status = fleet.status();
    assert_eq!(each(&status["services"], "name"), ["db", "db", "web", "web"]);
    assert_eq!(each(&status["volumes"], "name"), ["db.live/1/data", "db.trial/1/data"]);
    for command in [
        "restart db --yes",
        "logs db",
        "history db",
        "why db",
        "exec db -- true",
        "volume purge db --yes",
    ] {
        let refused = run(&fleet, command).says("say db.live or db.trial");
        assert_ne!(refused.code, Some(0), "{refused:?}");
    }
    run(&fleet, "secret set OTHER --file value --project trail --yes").says("the nearest is trial");
    run(&fleet, "project rm trail --yes").ok();
    set_key(&fleet, "whose", "").says("give --project live or trial");
    set_key(&fleet, "newer", " --project trial").ok();
    assert_eq!([get("live", "/env?KEY"), get("trial", "/env?KEY")], ["of-live", "newer"]);

    // The token is from before the namesake.
    let settings = std::fs::read_to_string(fleet.path("fleet/client.toml")).unwrap();
    let address = settings.lines().find(|it| it.starts_with("coordinator")).unwrap();
    let settings = fleet.write("ci.toml", format!("{address}\ntoken = {:?}\n", token.trim()));
    let as_ci = |line: &str| {
        let mut command = fleet.command(&line.split(' ').collect::<Vec<_>>());
        command.env("TIDEWALL_CONFIG", &settings);
        kit::Running::start(command).wait()
    };
    as_ci("restart web.live --yes").ok().says("~ web (restart) in project live");
    as_ci("restart web.trial --yes").says("this token may not change the service web.trial");
    as_ci("logs web.trial").says("another project's");

    assert_eq!(
        each(&run(&fleet, "project ls --json").ok().json()["projects"], "name"),
        ["live", "trial"]
    );
    run(&fleet, "project rm live --yes").ok().says("`tidewall volume purge db.live`");
    assert_eq!(get("trial", "/call?DB/"), "trial");
    run(&fleet, "volume purge db.live --yes").ok();
    run(&fleet, "project rm live --yes").ok().says("secret live/KEY");
    assert_eq!(each(&run(&fleet, "project ls --json").ok().json()["projects"], "name"), ["trial"]);
    run(&fleet, "exec db -- ls data/mark").ok();

    // The stored name `web` is free again, and whoever gets it inherits neither the token nor the logs.
    run(&fleet, "rm web --yes").ok();
    fleet.apply(&format!("project = \"blog\"\n{}", service("web", "of-blog", ""))).ok();
    assert_eq!(each(&fleet.status()["services"], "stored_name"), ["db.trial", "web"]);
    as_ci("restart web --yes").says("this token may not");
    assert!(!run(&fleet, "logs web").ok().says("of-blog").stdout.contains("v1"));
}
