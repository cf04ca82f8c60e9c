use serde_json::json;

use super::*;
use crate::package::Release;

const FLEET: &str = "00000000000000aa";
/// A line that a test gives comes first, and so counts instead of the one here.
const DEBIAN: &str = "time=1000000\nsystem=Debian 12\nhost_name=debian\nkernel=6.1.0-9\narchitecture=amd64\n\
    systemd=252 (252.39-1)\nglibc=2.36\nhaproxy_candidate=2.6.12-1\nfree_kib=9000000\n";

/// `lines` are the probe's, with semicolons between them.
fn host(name: &str, address: &str, lines: &str) -> Host {
    let printed =
        format!("{}\n{DEBIAN}boot={name}\naddress=eth0 {address}", lines.replace("; ", "\n"));
    Host {
        destination: format!("root@{name}").parse().unwrap(),
        facts: Ok(Facts::read(&printed, 1_000_000)),
        name: None,
        given: Given::default(),
        is_edge: None,
    }
}

fn dialled(mut host: Host, at: &str) -> Host {
    let facts = host.facts.as_mut().unwrap();
    (facts.dialled, facts.reached_at) = (at.parse().ok(), Some((facts.addresses[0], 22).into()));
    host
}

fn unreachable(name: &str) -> Host {
    Host { facts: Err("no route".into()), ..host(name, "10.0.0.9", "") }
}

fn member(number: u8) -> String {
    format!(
        "tidewall=1.0; agent_is_enabled=yes; member_fleet={FLEET}; member_node={number:016}; member_removed=false"
    )
}

/// Of the fleet `shop`, which has the nodes 1 and 2.
fn coordinator(more: &str) -> Host {
    let node = |number: u8, name| json!({ "id": format!("{number:016}"), "name": name, "state": "ready", "roles": ["worker"] });
    let status = json!({ "fleet": FLEET, "fleet_name": "shop", "mesh": "10.213.0.0/16", "nodes": [node(1, "debian"), node(2, "b")] });
    let lines = format!(
        "{more}; {}; is_coordinator=yes; coordinator_address=203.0.113.1; status={status}",
        member(1)
    );
    host("a", "203.0.113.1", &lines)
}

fn plan_named(hosts: &[Host], fleet_name: Option<&str>) -> Plan {
    plan_with(hosts, fleet_name, Some(MeshNetwork::default()))
}

fn plan_with(hosts: &[Host], fleet_name: Option<&str>, mesh_network: Option<MeshNetwork>) -> Plan {
    let glibc = Some(Release(2, 34));
    let packages =
        [Package { version: "1.0".into(), architecture: "amd64".into(), glibc, file: None }];
    let name = fleet_name.map(|name| name.parse().unwrap());
    draw(&Request {
        hosts,
        packages: &packages,
        fleet_name: name.as_ref(),
        fleet: None,
        mesh_network,
    })
}

fn plan(hosts: &[Host]) -> Plan {
    plan_named(hosts, None)
}

fn work(plan: &Plan, index: usize) -> &Work {
    plan.hosts[index].as_ref().unwrap()
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn join(public_address: Option<&str>, is_behind_nat: bool) -> Option<SetUp> {
    Some(SetUp::Join { address: None, public_address: public_address.map(ip), is_behind_nat })
}

#[test]
fn an_unfit_host_is_left_out_with_its_cause_and_the_others_go_on() {
    let stranger = member(1).replace(FLEET, "00000000000000bb");
    for (lines, cause) in [
        ("architecture=arm64", "a --package for arm64"),
        ("glibc=2.31", "glibc 2.31, and this program needs 2.34"),
        ("systemd=247 (247.3)", "systemd 247"),
        ("kernel=4.19.0", "Linux 4.19"),
        ("haproxy_candidate=2.4.22-0ubuntu0", "offers HAProxy 2.4"),
        ("free_kib=102400", "100 MiB free"),
        ("time=1007200", "120 minutes apart"),
        ("listener=7401 nc", "nc listens on port 7401"),
        ("address=eth1 10.213.4.4", "within the mesh's"),
        ("boot=a", "the same host as root@a"),
        (&stranger, "in another fleet, 00000000000000bb"),
        (&member(2).replace("tidewall=1.0", ""), "without the package"),
        (&member(3), "was removed"),
    ] {
        let hosts = [
            coordinator("knows_up=yes"),
            host("x", "203.0.113.2", lines),
            host("c", "203.0.113.3", ""),
        ];
        let plan = plan(&hosts);
        let problem = plan.hosts[1].as_ref().err().unwrap_or_else(|| panic!("{lines} will do"));
        assert!(problem.contains(cause), "{problem}");
        assert!(plan.fleet.is_ok() && work(&plan, 0).changes_nothing());
        assert_eq!(work(&plan, 2).set_up, join(None, false));
    }
}

#[test]
fn only_an_edge_needs_port_80_and_a_way_in() {
    let web_server = |name, address| host(name, address, "listener=80 nginx");
    let blocked = plan(&[web_server("a", "203.0.113.1")]);
    assert!(
        blocked.fleet.is_err() && blocked.hosts[0].as_ref().is_err_and(|it| it.contains("nginx"))
    );
    let hidden = Host { is_edge: Some(true), ..host("c", "192.168.1.3", "") };
    let plan = plan(&[host("a", "203.0.113.1", ""), web_server("b", "203.0.113.2"), hidden]);
    assert_eq!(work(&plan, 0).roles, [NodeRole::Worker, NodeRole::Edge]);
    assert_eq!(work(&plan, 1).roles, [NodeRole::Worker]);
    assert!(plan.hosts[2].as_ref().is_err_and(|it| it.contains("behind NAT")));
}

#[test]
fn what_will_not_work_afterwards_is_said_beforehand() {
    let first = host("a", "203.0.113.1", "has_closed_ufw=yes; listener=443 caddy");
    let plan = plan(&[first, host("b", "192.168.1.2", ""), host("c", "192.168.1.3", "")]);
    let said = |index| work(&plan, index).warnings.concat();
    assert!(said(0).contains("ufw allow 80,443") && said(0).contains("caddy"), "{}", said(0));
    assert!(said(1).is_empty() && said(2).contains("no tunnel"));
}

#[test]
fn no_second_fleet_begins_where_the_first_may_have_been_meant() {
    let blank = || host("d", "203.0.113.4", "");
    let silent =
        host("a", "203.0.113.1", r#"is_coordinator=yes; status={"error":{"message":"refused"}}"#);
    for (hosts, cause) in [
        ([unreachable("a"), blank()], "root@a is left out"),
        ([blank(), host("b", "203.0.113.2", &member(2))], "root@b is a node of the fleet"),
        ([blank(), silent], "the coordinator on root@a must answer"),
    ] {
        let blocker = plan(&hosts).fleet.err().unwrap();
        assert!(blocker.contains(cause), "{blocker}");
    }
    let hosts = [blank(), coordinator("knows_up=yes")];
    assert_eq!(plan(&hosts).fleet.unwrap().lead, 1);
    let apart = plan_named(&hosts, Some("staging"));
    assert!(apart.hosts[1].as_ref().is_err_and(|it| it.contains("another fleet, shop")));
    assert_eq!(apart.fleet.unwrap().label(), "staging (new)");
    assert!(plan_named(&hosts[1..], Some("staging")).fleet.is_err());

    let (staging, fleet) = ("staging".parse().ok(), FLEET.parse().ok());
    let request = Request {
        hosts: &hosts,
        packages: &[],
        fleet_name: staging.as_ref(),
        fleet,
        mesh_network: None,
    };
    assert!(draw(&request).fleet.is_err_and(|it| it.contains("not for staging")));
    let nameless = coordinator(&format!("status={}", json!({ "fleet": FLEET, "nodes": [] })));
    assert!(
        plan_named(&[blank(), nameless], Some("shop"))
            .fleet
            .is_err_and(|it| it.contains("no name yet"))
    );
}

#[test]
fn addresses_follow_from_where_the_hosts_are() {
    let set_ups = |hosts: &[Host]| -> Vec<_> {
        plan(hosts).hosts.into_iter().map(|work| work.ok().and_then(|it| it.set_up)).collect()
    };
    let init = |reach| Some(SetUp::Init(reach));
    let both = || host("a", "203.0.113.1", "address=docker0 172.17.0.1; address=eth1 10.1.0.1");
    let cloud = |name, own, public| dialled(host(name, own, "address=docker0 172.17.0.1"), public);
    let home = || host("h", "192.168.1.5", "address=eth0 2001:db8::5");

    let anywhere = [both(), cloud("b", "172.31.0.2", "198.51.100.2:22"), home()];
    let expected = [
        init(Reach::Public(ip("203.0.113.1"))),
        join(Some("198.51.100.2"), false),
        join(None, true),
    ];
    assert_eq!(set_ups(&anywhere), expected);

    let forwarded =
        [cloud("a", "172.31.0.1", "198.51.100.1:22"), dialled(home(), "198.51.100.9:2222")];
    let mapped = Reach::Mapped { own: ip("172.31.0.1"), public: ip("198.51.100.1") };
    assert_eq!(set_ups(&forwarded), [init(mapped), join(None, true)]);

    let behind_a_bastion = [both(), host("b", "10.1.0.2", ""), host("c", "10.1.7.3", "")];
    let expected = [init(Reach::Private(ip("10.1.0.1"))), join(None, false), join(None, false)];
    assert_eq!(set_ups(&behind_a_bastion), expected);

    let plain = |hosts: &[Host]| plan_with(hosts, None, None).fleet.map(|it| it.address.ip());
    assert_eq!(plain(&[both()]), Ok(ip("10.1.0.1")));
    assert!(plain(&anywhere).is_err_and(|it| it.contains("--no-mesh needs")));

    let unsure = plan(&[both(), host("b", "10.1.0.2", ""), unreachable("c")]);
    assert!(unsure.fleet.is_err_and(|it| it.contains("root@c may not be in that network")));

    let from_home = plan(&[home(), both()]);
    assert!(from_home.hosts[1].as_ref().is_err_and(|it| it.contains("not in the private network")));
}

#[test]
fn hosts_with_one_name_get_different_ones() {
    let names = |hosts: &[Host]| -> Vec<_> {
        plan(hosts).hosts.into_iter().map(|it| it.unwrap().node.unwrap().to_string()).collect()
    };
    let at = |name| host(name, "10.0.0.1", "");
    let own = host("c", "10.0.0.1", "host_name=Web1");
    assert_eq!(names(&[at("a.example.com"), at("a.example.org"), own]), ["a", "debian-1", "web1"]);
    assert_eq!(names(&[at("10.0.0.1"), at("10.0.0.2")]), ["debian-1", "debian-2"]);
    let given = Host { name: "debian-1".parse().ok(), ..at("z") };
    assert_eq!(
        names(&[coordinator("knows_up=yes"), at("b"), given]),
        ["debian", "debian-2", "debian-1"]
    );
}

#[test]
fn only_the_first_release_is_replaced() {
    let second = |more| host("b", "203.0.113.2", &format!("{more}; {}", member(2)));
    let released = plan(&[coordinator("tidewall=0.1.0"), second("tidewall=0.1.0")]);
    assert!(
        released.hosts.iter().flatten().filter(|it| it.is_upgrade && it.set_up.is_none()).count()
            == 2
    );

    let later = "tidewall=2.0; knows_up=yes";
    let plan = plan(&[coordinator(later), second(later), host("c", "203.0.113.3", "")]);
    assert!(work(&plan, 0).changes_nothing() && work(&plan, 1).changes_nothing());
    assert!(plan.hosts[2].as_ref().is_err_and(|it| it.contains("the fleet runs 2.0")));
}

#[test]
fn a_run_that_was_cut_off_is_finished() {
    let status = json!({ "fleet": FLEET, "nodes": [] });
    let lines = format!(
        "tidewall=1.0; knows_up=yes; has_begun_init=yes; is_coordinator=yes; coordinator_address=10.0.0.1; status={status}"
    );
    let plan_of_init = plan(&[host("a", "10.0.0.1", &lines)]);
    assert!(matches!(work(&plan_of_init, 0).set_up, Some(SetUp::Init(_))));

    let only_coordinates = plan(&[host("a", "10.0.0.1", &lines.replace("has_begun_init=yes", ""))]);
    assert!(work(&only_coordinates, 0).changes_nothing());

    let unpacked = member(2).replace("tidewall=", "half_installed=");
    assert!(
        work(&plan(&[coordinator("knows_up=yes"), host("b", "203.0.113.2", &unpacked)]), 1)
            .is_upgrade
    );

    let idle = member(2).replace("agent_is_enabled", "knows_up");
    let plan = plan(&[coordinator("knows_up=yes"), host("b", "203.0.113.2", &idle)]);
    assert_eq!(work(&plan, 1).set_up, Some(SetUp::FinishJoining));
}
