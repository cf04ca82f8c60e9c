//! Containers that the release started, with data at a `VOLUME` that no file lists.

use kit::docker::{self, Image};
use kit::{http, items};

use super::{Fleet, HTTP, NODES};
use crate::{BINARY, homes, pid, run, text};

#[test]
fn an_images_data_outlives_an_exit_a_drain_a_roll_back_and_being_listed() {
    if !docker::is_available() {
        return;
    }
    let Some(released) = super::released() else { return };
    let image = Image::of_workload("v1", "VOLUME /data /empty");
    let mut fleet = Fleet::start(released, "haproxy".as_ref());
    let table = |name: &str, more: &str| {
        format!(
            "[service.{name}]\nimage = {{ local = {:?} }}\nroute = '{name}.test'\ninit = true\n{more}\n",
            image.name
        )
    };
    fleet.cli.apply(&(table("db", "") + &table("other", ""))).ok();
    let edge = fleet.address(HTTP);
    let count = |name: &str| {
        kit::eventually("it answers", || {
            match http::get(edge, &format!("{name}.test"), "/count?/data/n").unwrap() {
                answer if answer.status == 200 => Ok(answer.body),
                answer => Err(answer.status),
            }
        })
    };
    assert_eq!([count("db"), count("other")], ["1", "1"]);

    fleet.cli.binary = BINARY.into();
    let mounted = table("other", "mounts.'/media' = '/tmp'");
    fleet.cli.apply(&mounted).exits(1).says("too old for `mounts` of other");
    fleet.restart_coordinator();
    let listed = "volumes.data = '/data'\nscratch = '/empty'";
    fleet.cli.apply(&table("db", listed)).exits(1).says("needs a newer agent");
    for name in NODES {
        fleet.restart_agent(name);
    }
    run(&fleet.cli, "status").ok().says("db/1 has data in /data");
    // The release stored it as one archive, and this version would send its layers.
    fleet.cli.apply(&table("other", "")).ok().says("No changes");

    // The first exit is under the release's container shim, and the second under this version's.
    for next in ["2", "3"] {
        let old = fleet.cli.replicas("db").remove(0);
        kit::signal(pid(&old), kit::Signal::SIGKILL);
        kit::until("it runs again", || {
            fleet
                .cli
                .replicas("db")
                .iter()
                .any(|it| it["state"] == "serving" && it["pid"] != old["pid"])
        });
        assert_eq!(count("db"), next);
    }

    fleet
        .cli
        .apply(&table("db", &format!("{listed}\nenv.CRASH = 'no'")))
        .exits(1)
        .says("Rolled back");
    assert_eq!(count("db"), "4");
    fleet.cli.apply(&table("db", listed)).ok();
    assert_eq!(count("db"), "5");

    let node = homes(&fleet.cli, "other").remove(0);
    run(&fleet.cli, &format!("node drain {node} --yes")).ok();
    let volumes = fleet.cli.status()["volumes"].clone();
    let [_, left] = items(&volumes) else { panic!("{volumes:#}") };
    assert_eq!(std::fs::read_to_string(format!("{}/n", text(&left["folder"]))).unwrap(), "x");
    run(&fleet.cli, &format!("volume purge {} --yes", text(&left["name"]))).ok();
    run(&fleet.cli, "rm other --yes").ok();
    run(&fleet.cli, "rm db --yes").ok();
    assert_eq!(crate::each(&fleet.cli.status()["volumes"], "name"), ["db/1/data"]);
    let filter = format!("ancestor={}", image.id);
    assert_eq!(docker::run(&["ps", "--all", "--quiet", "--filter", &filter]).ok().stdout, "");
}
