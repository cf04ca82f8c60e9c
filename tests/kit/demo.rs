//! `make demo`: deploys examples/hello to a dev fleet, and updates it under load.

use std::process::ExitCode;

use tidewall_test_kit::{DevFleet, Load, Signal, repository};

fn main() -> ExitCode {
    let binary = std::env::args().nth(1).expect("usage: demo PATH_OF_TIDEWALL");
    let binary = std::fs::canonicalize(binary).expect("the binary is built");
    println!("\n$ tidewall dev --nodes 3 --proxies 2");
    let mut fleet = DevFleet::builder(binary).nodes(3).proxies(2).start();
    let show = |line: &str| {
        println!("\n$ tidewall {line}");
        let mut command = fleet.command(&line.split(' ').collect::<Vec<_>>());
        // Ctrl-C reaches `dev` too, which then stops the fleet.
        assert!(command.current_dir(repository()).status().unwrap().success());
    };
    show("apply examples/hello/fleet.toml --var version=v1 --yes");

    println!(
        "\nTen keep-alive clients now send GETs, POSTs and one-second POSTs, and never retry."
    );
    println!("The service has no shutdown handling: SIGTERM kills it at once.");
    let load = Load::mixed(&fleet.proxies(), "localhost", "/slow");
    let reloads_before: u64 = fleet.reloads().iter().sum();
    load.await_more(200);
    show("apply examples/hello/fleet.toml --var version=v2 --yes");
    load.await_more(200);
    let tally = load.finish();
    show("status");

    let answers: Vec<_> =
        tally.versions.iter().map(|(version, count)| format!("{count} by {version}")).collect();
    println!("\nrequests sent:   {} (answered: {})", tally.sent, answers.join(", "));
    println!("requests failed: {}", tally.failures.len());
    println!(
        "HAProxy reloads during the update: {}",
        fleet.reloads().iter().sum::<u64>() - reloads_before
    );
    for failure in tally.failures.iter().take(10) {
        println!("  {failure}");
    }
    fleet.stop(Signal::SIGINT).ok();
    if tally.failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
