//! Which of several fleets a command goes to.

use std::fs;

use kit::{DevFleet, Run, Running};

use crate::{each, fleet, scratch};

#[test]
fn a_command_goes_to_the_fleet_that_was_chosen_and_never_to_another() {
    let [old, new] = [(); 2].map(|()| fleet().nodes(1).proxies(0).start());
    let home = scratch();
    let with = |variables: &[(&str, &str)], line: &str| {
        let mut command = home.command(&line.split(' ').collect::<Vec<_>>());
        command.env("XDG_CONFIG_HOME", home.path("")).env_remove("TIDEWALL_CONFIG");
        command.env_remove("TIDEWALL_CONTEXT").envs(variables.iter().copied());
        Running::start(command).wait()
    };
    let run = |line| with(&[], line);
    let reaches =
        |run: Run, fleet: &DevFleet| assert_eq!(run.ok().json()["fleet"], fleet.status()["fleet"]);
    let sign_in = |fleet: &DevFleet, folder| {
        let folder = home.path(folder);
        fleet.run(&["cert", "issue", "--admin", "--out", folder.to_str().unwrap()]).ok();
    };
    run("context ls").ok().says("No contexts yet");

    sign_in(&old, "tidewall");
    sign_in(&new, "tidewall/contexts/new");
    reaches(run("status --json"), &old);
    reaches(run("status --json --context new"), &new);
    reaches(with(&[("TIDEWALL_CONTEXT", "new")], "status --json"), &new);
    run("context use nwe").exits(2).says("choose among default, new");
    run("status --context nwe").exits(2).says("there is no context nwe");
    run("status --context ../new").exits(2).says("not a valid");
    run("status --context new --config x").exits(2).says("not both");

    run("context use new").ok();
    reaches(run("status --json"), &new);
    reaches(run("--context default status --json"), &old);
    let listed = run("context ls --json").ok().json();
    assert_eq!(each(&listed["contexts"], "name"), ["default", "new"]);
    run("context ls").ok().says("* new");

    let file = old.path("fleet/client.toml");
    let variable = [("TIDEWALL_CONFIG", file.to_str().unwrap())];
    reaches(with(&variable, "status --json"), &old);
    reaches(with(&variable, "status --json --context new"), &new);
    with(&variable, "context use new").ok().says("warning: TIDEWALL_CONFIG is set");

    fs::remove_dir_all(home.path("tidewall/contexts/new")).unwrap();
    run("status").exits(2).says("there is no context new");
    run("context use default").ok();
    reaches(run("status --json"), &old);
}

#[test]
fn up_refuses_bad_input_before_it_connects() {
    let home = scratch();
    home.write("notes.txt", "text");
    for (line, cause) in [
        ("up -- -oProxyCommand=x", "is not HOST"),
        ("up root@a:2222", "ssh://root@a:2222"),
        ("up root@a --edge b", "is not among the hosts"),
        ("up root@a --with nginx-", "not a package's name"),
        ("up root@a --package notes.txt", "notes.txt: it is no .deb file"),
        ("up root@a --context default", "give a new name"),
    ] {
        let mut command = home.command(&line.split(' ').collect::<Vec<_>>());
        // With no ssh to be found, nothing can be reached by mistake.
        command.env("PATH", home.path("")).env("XDG_CONFIG_HOME", home.path(""));
        Running::start(command).wait().exits(2).says(cause);
    }
}
