//! Celery's pool of processes, with Redis as its broker.

use std::net::SocketAddr;
use std::process::Command;

use kit::{Running, until};

use super::{PYTHON, await_reloads, fleet_with, folder, program};
use crate::edge::listeners;

const REDIS: &str = "/usr/bin/redis-server";

#[test]
fn running_tasks_are_finished_across_a_restart_and_an_update_with_a_reload() {
    let Some(fleet) = fleet_with(&[REDIS, "/usr/lib/python3/dist-packages/celery"]) else { return };
    let (edges, notes) = (listeners(&fleet, 5), fleet.path("notes"));
    let file = |version: &str, tunnel: &str| {
        let command = [REDIS, "--bind", "${HOST}", "--port", "${PORT}"];
        let redis =
            format!("route = {{ tcp = {} }}\ntimeouts.tunnel = {tunnel:?}", edges[0].port());
        // The default is a process for each core.
        let pool = format!("--concurrency={}", edges.len());
        let worker = format!(
            "port = false\nuses = [\"redis\"]\nenv.NOTES = {notes:?}\n\
             health.min_uptime = \"1s\"\nstop_grace = \"60s\""
        );
        let celery = [PYTHON, "-m", "celery", "-A", "tasks", "worker", &pool];
        program("redis", &command, "v1", &redis) + &program("worker", &celery, version, &worker)
    };
    let send = |edge: &SocketAddr| {
        let (mut command, port) = (Command::new(PYTHON), edge.port().to_string());
        command.arg(folder().join("servers/tasks.py")).arg(&port).env("NOTES", &notes);
        command.env("REDIS_HOST", "127.0.0.1").env("REDIS_PORT", &port);
        Running::start(command)
    };
    // A task goes in through each edge, and cannot end before the worker has had its signal.
    let finishes_its_tasks = |change: &dyn Fn() -> Running| {
        let note = |edge: &SocketAddr, what| notes.join(format!("{}.{what}", edge.port()));
        let senders: Vec<_> = edges.iter().map(send).collect();
        for sender in senders {
            sender.wait().ok();
        }
        until("every task runs", || edges.iter().all(|edge| note(edge, "begun").exists()));
        let change = change();
        until("the worker is told to stop", || notes.join("stopping").exists());
        fleet.write("notes/go", "");
        change.wait().ok();
        let done = edges.iter().map(|edge| std::fs::read_to_string(note(edge, "done")));
        assert_eq!(done.flatten().collect::<Vec<_>>(), vec!["v1"; edges.len()]);
        std::fs::remove_dir_all(&notes).unwrap();
        std::fs::create_dir(&notes).unwrap();
    };
    std::fs::create_dir(&notes).unwrap();
    fleet.apply(&file("v1", "1h")).ok();

    finishes_its_tasks(&|| fleet.spawn(&["restart", "worker", "--yes"]));
    let reloads = fleet.reloads();
    finishes_its_tasks(&|| fleet.start_apply(&file("v2", "2h")));
    await_reloads(&fleet, &reloads);
}
