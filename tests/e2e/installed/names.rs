//! Processes find what they use, and their peers, by name.

use kit::eventually;
use kit::hosts::Hosts;

use super::{apply, service};

pub fn processes_reach_services_and_peers_by_name(hosts: &Hosts) {
    let host = &hosts[0];
    let peers = service(
        "web",
        "route = []\nreplicas = 3\ncluster = true\nport = 5432\nvolumes.data = 'data'",
    );
    let caller = service("caller", "route = []\nuses = 'web'\nplacement.nodes = 'host-1'");
    apply(hosts, &format!("project = 'other'\n{peers}{caller}"));
    let ask = |from: &str, url: &str| {
        host.try_sh(&format!("tidewall exec {from} -- curl -sS -m 5 {url}"))
    };
    ask("caller", "web:5432").ok().says("v1 web");
    assert_eq!(host.sh("tidewall exec web.other -- id -un").stdout, "tw-webPother\n");
    assert_eq!(
        host.sh("tidewall exec web.other -- printenv TIDEWALL_PEERS").stdout,
        "web-1,web-2,web-3\n"
    );

    host.sh("tidewall restart web.other --yes");
    for (from, to) in [(1, 2), (2, 3), (3, 1), (1, 1)] {
        eventually("a slot reaches another", || {
            let answer = ask(&format!("web.other/{from}"), &format!("web-{to}:5432"));
            answer.stdout.starts_with(&format!("v1 web {to}")).then_some(()).ok_or(answer)
        });
    }
    host.sh("nft flush ruleset");
    eventually("the names are back", || {
        let answer = ask("caller", "web:5432");
        (answer.code == Some(0)).then_some(()).ok_or(answer)
    });
    host.sh("tidewall project rm other --yes; tidewall volume purge web.other --yes");
}
