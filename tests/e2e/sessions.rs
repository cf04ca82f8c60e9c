//! Clients that a cookie, a table or a hash ties to one replica.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use kit::http::{self, Connection, Response};
use kit::{DevFleet, service};

use crate::reloads::force_reload;
use crate::{BRANCHES, Held, await_wait, fleet_on};

fn get(proxy: SocketAddr, host: &str, path: &str, cookie: &str) -> Response {
    let mut connection = Connection::open(proxy).unwrap();
    connection.send("GET", host, path, &format!("cookie: {cookie}\r\n"), "").unwrap();
    connection.receive().unwrap()
}

fn cookie_of(response: &Response) -> String {
    let cookie =
        response.header("set-cookie").unwrap_or_else(|| panic!("{response:?} sets no cookie"));
    cookie.split(';').next().unwrap().into()
}

fn start() -> Option<DevFleet> {
    fleet_on(&BRANCHES).map(|fleet| fleet.nodes(1).start())
}

#[test]
fn a_cookie_leads_to_one_replica_through_every_edge() {
    let Some(fleet) = start() else { return };
    let own = "snippet = \"cookie SRV insert indirect dynamic\\ndynamic-cookie-key any\"";
    let file = |version| {
        service("web", version, "replicas = 3\nsticky = true")
            + &service("own", version, &format!("replicas = 3\n{own}"))
    };
    fleet.apply(&file("v1")).ok();
    let reloads = fleet.reloads();
    fleet.apply(&file("v2")).ok();
    assert_eq!(fleet.reloads(), reloads);

    for (host, first) in ["web.test", "own.test"]
        .into_iter()
        .flat_map(|host| fleet.proxies().into_iter().map(move |it| (host, it)))
    {
        let answer = http::get(first, host, "/").unwrap();
        for proxy in fleet.proxies().repeat(3) {
            assert_eq!(get(proxy, host, "/", &cookie_of(&answer)).body, answer.body);
        }
    }
}

#[test]
fn no_kind_of_persistence_leads_to_a_replica_that_drains() {
    let Some(fleet) = start() else { return };
    let table = "snippet = \"stick-table type ip size 100\\nstick on src\"";
    for (name, tie) in [("cookie", "sticky = true"), ("table", table)] {
        let (host, file) = (format!("{name}.test"), |version| {
            service(name, version, &format!("drain = '20m'\n{tie}"))
        });
        fleet.apply(&file("v1")).ok();
        let answers: Vec<_> =
            fleet.proxies().iter().map(|it| http::get(*it, &host, "/").unwrap()).collect();
        let cookie = if name == "cookie" { cookie_of(&answers[0]) } else { "none=1".into() };
        // These keep the old server in each proxy.
        let held: Vec<_> =
            fleet.proxies().iter().map(|it| Held::begin(&fleet, *it, &host)).collect();

        let update = fleet.start_apply(&file("v2"));
        await_wait(&fleet, "request in flight");
        for proxy in fleet.proxies() {
            assert_eq!(get(proxy, &host, "/", &cookie).word(0), "v2", "{name} through {proxy}");
        }
        for held in held {
            held.succeeds();
        }
        update.wait().ok();
    }
    fleet
        .apply(&service("web", "v1", "snippet = 'option persist'"))
        .exits(2)
        .says("remove the line");
}

#[test]
fn a_hash_uses_every_replica_and_gives_one_answer_across_edges_and_reloads() {
    let Some(fleet) = start() else { return };
    let file = |version| {
        ["uri", "random"]
            .map(|it| service(it, version, &format!("replicas = 4\nbalance = '{it}'")))
            .concat()
    };
    fleet.apply(&file("v1")).ok();
    // These replicas' servers are added at run time.
    fleet.apply(&file("v2")).ok();
    let slots = |host: &str| -> Vec<Vec<String>> {
        let through = |proxy| {
            let mut connection = Connection::open(proxy).unwrap();
            let slot = |n: u32| {
                connection
                    .request("GET", host, &format!("/page/{}", n * 7919), "")
                    .unwrap()
                    .word(2)
                    .to_owned()
            };
            (0..200).map(slot).collect()
        };
        fleet.proxies().into_iter().map(through).collect()
    };
    let before = slots("uri.test");
    for answers in before.iter().chain(&slots("random.test")) {
        assert_eq!(answers.iter().collect::<BTreeSet<_>>().len(), 4);
    }
    // HAProxy 3.0 has a ring of its own.
    let mut alike = before.iter().zip(BRANCHES).filter(|(_, branch)| *branch != "3.0");
    assert!(alike.all(|(answers, _)| *answers == before[0]));
    force_reload(&fleet, 0);
    assert_eq!(slots("uri.test"), before);
}
