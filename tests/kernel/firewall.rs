//! The agent's nftables rules, on a kernel that has each part of nftables as a module.

use crate::machines::{Outside, eventually};
use crate::{Machines, exec, get, replica_on, settled, text};

pub fn a_stranger_reaches_no_replica(machines: &Machines, outside: &Outside) {
    let (status, worker) = (settled(machines), &machines[1]);
    let db = replica_on(&status, "db", worker);
    let (db, edge) = (text(&db["address"]), &machines[0].address);
    outside
        .try_sh(&format!("curl -fsS -m 60 --noproxy '*' -H 'host: web.test' {edge}"))
        .ok()
        .says("web");

    // Linux answers for any of its addresses on any interface, so a neighbour needs only a route.
    let ip = db.split_once(':').unwrap().0;
    outside.try_sh(&format!("ip route replace {ip}/32 dev switch")).ok();
    let ask = || outside.try_sh(&format!("curl -fsS -m 5 --noproxy '*' {db}"));
    assert_ne!(ask().code, Some(0));

    // The control.
    worker.sh("systemctl stop tidewall-agent");
    assert_ne!(ask().code, Some(0));
    worker.sh("nft flush ruleset");
    ask().ok().says("v1 db");
    worker.sh("systemctl start tidewall-agent");
    eventually("the rules are back", || {
        Some(ask()).filter(|it| it.code == Some(0)).map_or(Ok(()), Err)
    });
}

pub fn a_replica_reaches_only_what_it_uses(machines: &Machines) {
    let status = settled(machines);
    let db = &replica_on(&status, "db", &machines[1])["address"];
    get(machines, "web", "/call?DB/").ok().says("v1 db");
    for machine in machines {
        let from = |service: &str, command: &str| {
            let slot = &replica_on(&status, service, machine)["slot"];
            exec(machines, &format!("{service}/{slot}"), command)
        };
        from("web", "curl -fsS -m 60 db").ok().says("v1 db");
        let proxy = from("web", "sh -c 'echo $DB_HOST:$DB_PORT'").ok().stdout;
        for address in [text(db), proxy.trim()] {
            let command = format!("curl -fsS -m 5 {address}");
            // It was refused, or got no answer.
            let run = from("other", &command);
            assert!(matches!(run.code, Some(7 | 28)), "{run:?}");
            // The control.
            machine.sh(&command).says("v1 db");
        }
    }
}
