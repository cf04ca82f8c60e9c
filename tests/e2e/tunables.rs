//! HAProxy's limits, listeners and workers, changed behind its agent's back.

use kit::http::{self, Connection};
use kit::{DevFleet, Signal, haproxy, items, service, until};

use crate::{BRANCHES, Held, fleet, fleet_on};

fn serves(fleet: &DevFleet, index: usize) -> bool {
    http::get(fleet.proxy(index), "web.test", "/").is_ok_and(|answer| answer.status == 200)
}

fn drift_counts(status: &serde_json::Value) -> Vec<u64> {
    items(&status["proxies"]).iter().map(|proxy| proxy["drift_count"].as_u64().unwrap()).collect()
}

/// Those of the process, and of each frontend and server.
fn limits(fleet: &DevFleet, index: usize) -> Vec<String> {
    let ask = |command| haproxy::admin(&fleet.proxy_dir(index), command);
    let (info, stat) = (ask("show info"), ask("show stat"));
    let own = info.lines().filter(|it| it.starts_with("Maxconn:") || it.contains("RateLimit:"));
    own.chain(stat.lines().filter_map(|row| row.split(',').nth(6))).map(Into::into).collect()
}

#[test]
fn whatever_the_socket_changes_is_put_back() {
    let Some(fleet) = fleet_on(&BRANCHES) else { return };
    let fleet = fleet.nodes(1).agents("drift_interval", "300ms").start();
    fleet.apply(&service("web", "v1", "")).ok();
    let server = format!("svc.web/{}", crate::text(&fleet.replicas("web")[0]["id"]));
    let (reloads, edges) = (fleet.reloads(), 0..fleet.proxies().len());
    let intact: Vec<_> = edges.clone().map(|index| limits(&fleet, index)).collect();
    let tamper = |command: &str| {
        let before = drift_counts(&fleet.converged());
        // Not every version takes every command.
        let is_taken =
            |index: &usize| haproxy::admin(&fleet.proxy_dir(*index), command).trim().is_empty();
        let changed: Vec<_> = edges.clone().filter(is_taken).collect();
        assert!(!changed.is_empty(), "{command}");
        fleet.status_once(&format!("`{command}` is found"), |status| {
            changed.iter().all(|index| drift_counts(status)[*index] > before[*index])
        });
        until("every edge serves", || edges.clone().all(|index| serves(&fleet, index)));
    };
    for command in [
        "disable frontend http".into(),
        "set maxconn frontend http 1".into(),
        "set maxconn global 1".into(),
        "set rate-limit sessions global 1".into(),
        format!("set server {server} check-port 1"),
        format!("set server {server} check-addr 127.0.0.9"),
        format!("set maxconn server {server} 1"),
        format!("set server {server}.last health down"),
    ] {
        tamper(&command);
        kit::eventually(&format!("`{command}` is undone"), || {
            let now: Vec<_> = edges.clone().map(|index| limits(&fleet, index)).collect();
            if now == intact { Ok(()) } else { Err((now, &intact)) }
        });
    }
    assert_eq!(fleet.reloads(), reloads);

    tamper("shutdown frontend http");
    fleet.status_once("only that took a reload", |status| {
        items(&status["proxies"])
            .iter()
            .zip(&reloads)
            .all(|(proxy, before)| proxy["reloads"] == before + 1)
    });
}

#[test]
fn an_optional_port_is_still_checked_at_the_main_one_after_a_repair() {
    let Some(fleet) = fleet_on(&BRANCHES) else { return };
    let fleet = fleet.nodes(1).agents("drift_interval", "300ms").start();
    let ports = "ports = { http = 80, debug = { port = 9229, optional = true } }\n\
                 route = ['web.test', { host = 'debug.test', port = 'debug' }]";
    fleet.apply(&service("web", "v1", ports)).ok();
    let replica = fleet.replicas("web").remove(0);
    let server = format!("{}:debug", crate::text(&replica["id"]));
    let main_port = crate::text(&replica["address"]).rsplit(':').next();
    for dir in (0..fleet.proxies().len()).map(|index| fleet.proxy_dir(index)) {
        haproxy::admin(&dir, &format!("set server svc.web:debug/{server} check-port 1"));
        kit::eventually("it is undone", || {
            let listing = haproxy::admin(&dir, "show servers state svc.web:debug");
            let row = listing.lines().find(|row| row.contains(&format!(" {server} "))).unwrap();
            (row.split(' ').nth(21) == main_port).then_some(()).ok_or(row.to_owned())
        });
    }
}

#[test]
fn a_full_proxy_is_not_converged() {
    let fleet = fleet().nodes(1).start();
    let table =
        "[proxy]\nsnippets.global = 'maxconn 4'\ntimeouts = { request = '20m', client = '20m' }\n";
    fleet.apply(&(table.to_owned() + &service("web", "v1", ""))).ok();
    let crowd = [(); 6].map(|()| Connection::open(fleet.proxy(0)).unwrap());
    fleet.status_once("it is seen to be full", |status| {
        status["converged"] == false
            && status["proxies"][0]["problem"].to_string().contains("limit of connections")
    });
    drop(crowd);
    fleet.converged();
}

#[test]
fn a_worker_that_is_stopped_or_told_to_finish_is_replaced() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(1).start()) else { return };
    fleet.apply(&service("web", "v1", "")).ok();
    let workers = |status: &serde_json::Value| -> Vec<_> {
        items(&status["proxies"]).iter().map(|proxy| proxy["worker_pid"].as_u64()).collect()
    };
    for signal in [Signal::SIGSTOP, Signal::SIGUSR1] {
        let before = workers(&fleet.converged());
        let held: Vec<_> =
            fleet.proxies().iter().map(|it| Held::begin(&fleet, *it, "web.test")).collect();
        for worker in before.iter().flatten() {
            kit::signal(*worker, signal);
        }
        fleet.status_once("each has a new worker", |status| {
            let mut pairs = workers(status).into_iter().zip(&before);
            status["converged"] == true
                && pairs.all(|(now, before)| now.is_some() && now != *before)
        });
        assert!((0..before.len()).all(|index| serves(&fleet, index)));
        for held in held {
            held.succeeds();
        }
    }
}
