//! `tidewall upgrade`, with real packages, dpkg and systemd.

use kit::hosts::{Host, Hosts};
use kit::{eventually, items, until};
use serde_json::Value;

use super::{apply, hand_out_the_package, load, released, replicas, service, settled};
use crate::{each, text};

/// Neither its daemons nor its installer start, and it lacks the installer's units.
const WRECKED: &str =
    "printf '#!/bin/sh\necho this build is broken >&2; exit 1\n' >usr/bin/tidewall
    echo >usr/share/tidewall/installer; rm usr/lib/systemd/system/tidewall-upgrade.*";

/// Makes VERSION.deb from this tree's package. `edit` runs in a folder that has that unpacked.
fn make_package(host: &Host, version: &str, edit: &str) {
    host.sh(&format!(
        "dpkg-deb --raw-extract tidewall_*.deb unpacked
         sed -i 's/^Version:.*/Version: {version}/' unpacked/DEBIAN/control
         (cd unpacked; {edit})
         dpkg-deb -Znone --build unpacked {version}.deb; rm -r unpacked"
    ));
}

fn own_version() -> String {
    env!("CARGO_PKG_VERSION").replace('-', "~")
}

fn begin(host: &Host, version: &str) -> String {
    host.sh(&format!("tidewall upgrade {version}.deb --yes --no-wait")).stdout.trim().to_owned()
}

/// `None` while no coordinator answers, or the host's own `tidewall` is broken.
fn operation(host: &Host, id: &str) -> Option<Value> {
    let listed: Value = serde_json::from_str(&host.try_sh("tidewall op ls --json").stdout).ok()?;
    let mut all = listed["operations"].as_array()?.iter();
    all.find(|it| it["id"].as_u64() == id.parse().ok()).cloned()
}

/// Each host's turn gets the tests' patience anew.
fn await_operation(host: &Host, id: &str, is_done: impl Fn(&Value) -> bool) {
    let mut last = Value::Null;
    while !is_done(&last) {
        last = eventually("the upgrade goes on", || {
            std::thread::sleep(std::time::Duration::from_millis(300));
            operation(host, id).filter(|now| *now != last).ok_or(last.clone())
        });
        assert!(last["ended_at"].is_null() || is_done(&last), "{last}");
    }
}

fn outcome(host: &Host, id: &str) -> kit::Run {
    await_operation(host, id, |it| !it["ended_at"].is_null());
    let run = host.try_sh(&format!("tidewall op watch {id}"));
    eprintln!("{run:?}");
    run
}

/// Of every replica and proxy, and of each unit that is no daemon.
fn processes(hosts: &Hosts) -> String {
    let status = settled(hosts);
    let proxy =
        |it: &Value| ["master_pid", "worker_pid", "reloads"].map(|key| it[key].as_u64().unwrap());
    let proxies: Vec<_> = items(&status["proxies"]).iter().map(proxy).collect();
    let script =
        "systemctl show -p MainPID 'tidewall-replica@*' tidewall-haproxy tidewall-mesh | sort";
    let units: Vec<_> = hosts.all().iter().map(|host| host.sh(script).stdout).collect();
    format!("{:?} {proxies:?} {units:?}", replicas(&status))
}

/// As dpkg and the running agents have it, with nothing of the upgrade left on any host.
#[track_caller]
fn all_have(hosts: &Hosts, version: &str) {
    for node in items(&settled(hosts)["nodes"]) {
        assert_eq!(node["package"]["version"], version, "{node}");
    }
    for host in hosts.all() {
        assert_eq!(host.sh("dpkg-query -W -f '${Version}' tidewall; dpkg --audit").stdout, version);
        let remains = "find /etc/systemd -name 'tidewall-upgrade*'; find /var/lib/tidewall/upgrade -name '*.deb'";
        until("its installer has tidied up", || host.sh(remains).stdout.is_empty());
    }
}

#[test]
fn a_released_fleet_is_upgraded_under_load_and_put_back_from_packages_that_fail() {
    let Some(hosts) = Hosts::boot(3) else { return };
    let Some(_) = released::set_up(&hosts) else { return };
    let first = &hosts[0];
    apply(&hosts, &service("web", "replicas = 3"));
    let (before, load) = (processes(&hosts), load(&hosts));

    first.sh("dpkg-deb --extract tidewall_*.deb new");
    let too_early = "new/usr/bin/tidewall upgrade tidewall_*.deb --yes";
    first
        .try_sh(too_early)
        .exits(1)
        .says("the coordinator is of the first release")
        .says("`tidewall up`");
    released::step_by_apt(&hosts, [0]);
    first.try_sh(too_early).exits(1).says("host-2 has an agent of the first release");
    released::step_by_apt(&hosts, [1, 2]);
    first.sh(too_early).says("No changes");

    make_package(first, "90.1", "true");
    a_held_lock_is_waited_for(&hosts);
    all_have(&hosts, "90.1");
    first.sh("tidewall audit").says("upgrade tidewall 90.1");
    assert_eq!(processes(&hosts), before);

    unfit_packages_change_nothing(first);
    make_package(first, "90.2", WRECKED);
    let failed = outcome(first, &begin(first, "90.2")).exits(1).says("this build is broken");
    failed.says("host-1 failed on 90.2: tidewall-coordinator did not start").says("Rolled back");
    all_have(&hosts, "90.1");

    let picky = "sed -i '/^ExecStart=/i ExecStartPre=/usr/bin/test %H != host-3' \
                 usr/lib/systemd/system/tidewall-agent.service";
    make_package(first, "90.3", picky);
    let failed = outcome(first, &begin(first, "90.3")).exits(1).says("host-2: is back, on 90.3");
    failed.says("host-3 failed on 90.3: tidewall-agent did not start").says("Rolled back");
    all_have(&hosts, "90.1");

    assert_eq!(processes(&hosts), before);
    assert!(!first.sh("tidewall events --tail 500").stdout.contains("is lost"));
    eprintln!("{} requests through the upgrades", load.finish_without_failures().sent);
}

fn a_held_lock_is_waited_for(hosts: &Hosts) {
    hosts[1].sh(
        "systemd-run --unit holder -p Type=notify -p NotifyAccess=all python3 -c \"import fcntl, os, time
lock = open('/var/lib/dpkg/lock-frontend', 'w'); fcntl.lockf(lock, fcntl.LOCK_EX)
os.system('systemd-notify --ready'); time.sleep(300)\"",
    );
    let id = begin(&hosts[0], "90.1");
    await_operation(&hosts[0], &id, |it| it["waits"].to_string().contains("Could not get lock"));
    hosts[1].sh("systemctl stop holder");
    outcome(&hosts[0], &id).ok().says("host-3: is back, on 90.1");
}

fn unfit_packages_change_nothing(first: &Host) {
    let daemons =
        || first.sh("systemctl show -p InvocationID tidewall-agent tidewall-coordinator").stdout;
    let (before, try_with) =
        (daemons(), |file: &str| first.try_sh(&format!("tidewall upgrade {file} --yes")));
    try_with("fleet.toml").exits(2).says("fleet.toml: it is not a Debian package");
    try_with("tidewall_*.deb").exits(1).says("A fleet cannot go back");
    first.sh("head -c 1000000 90.1.deb >cut.deb");
    try_with("cut.deb").exits(2).says("cut.deb: it is damaged");
    make_package(
        first,
        "91",
        &format!("{WRECKED}; sed -i 's/^Architecture:.*/Architecture: s390x/' DEBIAN/control"),
    );
    try_with("91.deb").exits(1).says("give a package for that architecture");
    make_package(
        first,
        "92",
        &format!("{WRECKED}; sed -i 's/^Depends:/& not-to-be-had,/' DEBIAN/control"),
    );
    try_with("92.deb")
        .exits(1)
        .says("apt cannot install what the package depends on")
        .says("not-to-be-had");

    let mut plan = first.sh("tidewall upgrade 92.deb --dry-run --json").json();
    plan["intent"]["packages"][0]["build"]["version"] = "93".into();
    let forged = serde_json::from_value::<shared::api::plan::Plan>(plan).unwrap().sealed();
    std::fs::write(first.path("/root/forged.json"), forged.to_json().to_string()).unwrap();
    first.try_sh("tidewall apply forged.json --yes").exits(2).says("is not what the plan says");

    let token = first.sh("tidewall token create --role deploy --name ci --service web").stdout;
    first.sh(&format!(
        "printf 'coordinator = \"10.0.0.1:7400\"\ntoken = \"{}\"' >ci.toml",
        token.trim()
    ));
    try_with("92.deb --config ci.toml").exits(1).says("may not do this");
    assert_eq!(daemons(), before);
}

#[test]
fn several_coordinators_are_upgraded_and_a_power_cut_in_mid_install_is_put_back() {
    let Some(mut hosts) = Hosts::boot(3) else { return };
    hand_out_the_package(&hosts);
    for host in hosts.all() {
        host.sh("dpkg -i tidewall_*.deb");
    }
    // The first host is no node, the second has both daemons, and the third an agent.
    let join =
        hosts[0].sh("tidewall init --coordinator-only --json").json()["join_command"].clone();
    hosts[1].sh(text(&join));
    hosts[2].sh(text(&join));
    super::ha::move_to_etcd(&hosts[0]);
    let token = hosts[0].sh("tidewall token create --role admin --name ha").stdout;
    hosts[1].sh(&format!("tidewall ha join 10.0.0.1 --token {}", token.trim()));

    // With no package named, it makes one of itself, which has other files than the one installed.
    let before = processes(&hosts);
    hosts[2]
        .sh("systemctl is-active tidewall-mesh || ip -d link show tidewall0 | grep -w wireguard");
    let plan = hosts[0].sh("tidewall upgrade --yes --no-wait --json").json();
    assert_eq!(each(&plan["changes"], "target"), ["host-2", "host-1", "host-3"]);
    outcome(&hosts[0], &plan["operation"]["id"].to_string()).ok();
    all_have(&hosts, &own_version());
    assert_eq!(processes(&hosts), before);

    // On the third host it stops halfway, where nothing of Tidewall could run.
    let halfway = "sed -i '2i [ $(hostname) != host-3 ] || { rm /usr/bin/tidewall \
                   /usr/share/tidewall/installer /usr/lib/systemd/system/tidewall-upgrade.*; \
                   touch /root/halfway; sleep 200; }' DEBIAN/postinst";
    make_package(&hosts[0], "90.2", halfway);
    let id = begin(&hosts[0], "90.2");
    await_operation(&hosts[0], &id, |it| it["done_count"] == 2);
    until("the third host is halfway", || hosts[2].path("/root/halfway").exists());
    hosts[2].try_sh("reboot --force --no-sync");
    hosts.await_shutdown(2);
    hosts.start(2);
    outcome(&hosts[0], &id)
        .exits(1)
        .says("host-3 failed on 90.2: the host or its installer stopped");
    all_have(&hosts, &own_version());

    a_host_goes_back_by_itself(&hosts);
}

/// The others get the package by hand, so that the upgrade takes only the third.
fn a_host_goes_back_by_itself(hosts: &Hosts) {
    let (first, third) = (&hosts[0], &hosts[2]);
    let may_be_mute = r#"sed -i -e 's/^Type=notify/Type=exec/' \
        -e "s|^ExecStart=\(.*\)|ExecStart=/bin/sh -c 'test -e /root/mute \&\& exec sleep 200; exec \1'|" \
        usr/lib/systemd/system/tidewall-agent.service"#;
    make_package(first, "90.3", may_be_mute);
    std::fs::copy(first.path("/root/90.3.deb"), hosts[1].path("/root/90.3.deb")).unwrap();
    for host in [&hosts[1], first] {
        host.sh("dpkg -i 90.3.deb");
    }
    until("status warns", || {
        first
            .try_sh("tidewall status")
            .stdout
            .contains(", and the coordinator 90.3; run `tidewall upgrade`")
    });
    settled(hosts);

    // Nor does the package's own script restart anything there.
    third.sh(
        "printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d; chmod +x /usr/sbin/policy-rc.d",
    );
    third.sh("touch mute; systemctl set-environment TIDEWALL_TRIAL_SECONDS=2");
    outcome(first, &begin(first, "90.3")).exits(1).says("had not returned to the fleet after 2 s");

    third.sh("rm mute; systemctl unset-environment TIDEWALL_TRIAL_SECONDS");
    let id = begin(first, "90.3");
    await_operation(first, &id, |it| it["waits"].to_string().contains("to install"));
    first.sh(&format!("tidewall op pause {id}"));
    await_operation(first, &id, |it| it["done_count"] == 1);
    until("it has had enough of the crashes", || {
        let crash = "grep -q '[0-9] kept$' /var/lib/tidewall/upgrade/state || exit 9
                     systemctl kill --signal=KILL tidewall-agent; sleep 2";
        third.try_sh(crash).code == Some(9)
    });
    outcome(first, &id).exits(1).says("its daemons kept crashing");
    assert_eq!(items(&settled(hosts)["nodes"])[1]["package"]["version"], own_version());
}
