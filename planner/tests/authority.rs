//! What a deploy token may change.

use kit::model::{Model, apply, drain, file, table};
use planner::authority::{may_plan, may_steer};
use shared::api::access::Role;
use shared::api::plan::Intent;

fn deployer() -> Role {
    Role::Deploy { services: ["web", "new"].map(|name| name.parse().unwrap()).into() }
}

#[test]
fn a_deploy_token_changes_its_own_services_and_nothing_that_reaches_beyond_them() {
    let mut model = Model::of("ash");
    let given = "snippet = \"option forwardfor\"\nvolumes.data = { at = \"data\", host_path = \"/srv/web\" }\nroute = \"web.test\"";
    model.carry_out(apply(&format!(
        "[group.g]\nmax = 3\n{}{}",
        table("web", given),
        table("db", "")
    )));
    model.carry_out(apply(&format!(
        "project = \"bank\"\n{}",
        table("bank", "route = [\"bank.test\", \"*.pay.test\"]")
    )));
    let restart = |name: &str| Intent::Restart { service: name.parse().unwrap() };
    for (intent, refusal) in [
        (restart("web"), None),
        (
            apply(&format!(
                "[fleet]\n[group.g]\nmax = 3\n{}",
                table("web", &format!("{given}\nenv.V = 2"))
            )),
            None,
        ),
        (apply(&table("new", "route = [\"web.test/api\", \"a.b.pay.test\"]")), None),
        (restart("db"), Some("change the service db")),
        (apply(&table("db", "")), Some("change the service db")),
        (
            Intent::Apply { file: file(&table("web", "")), prune: true, start_empty: false },
            Some("change the service db"),
        ),
        (apply("[fleet]\nlost_after = \"1h\""), Some("change [fleet]")),
        (apply("[proxy]\nhttp = 81"), Some("change [proxy]")),
        (apply("[group.g]\nmax = 4"), Some("change [group.g]")),
        (apply(&table("web", "snippet = \"option httplog\"")), Some("change web's `snippet`")),
        (apply(&table("web", "")), Some("change web's `snippet`")),
        (
            apply(&table("web", &format!("{given}\nreplicas = \"global\""))),
            Some("change web's `host_path`, or where it runs with one"),
        ),
        (
            apply(&table("new", "volumes.data = { at = \"data\", host_path = \"/etc\" }")),
            Some("change new's `host_path`, or where it runs with one"),
        ),
        (
            apply(&table("new", "route = \"new.test\"\nexternal = \"10.0.0.1:80\"")),
            Some("change new's `external` servers"),
        ),
        (apply(&table("new", "route = { tcp = 22 }")), Some("change new's `tcp` routes")),
        (
            apply(&table("new", "route = \"bank.test/login\"")),
            Some("route bank.test, which project bank serves"),
        ),
        (
            apply(&table("new", "route = \"eu.pay.test\"")),
            Some("route eu.pay.test, which project bank serves"),
        ),
        // Naming the other project does not make its hosts the token's.
        (
            apply(&format!("project = \"bank\"\n{}", table("new", ""))),
            Some("add a service to project bank, in which it has none"),
        ),
        (drain("ash"), Some("run `node drain`")),
    ] {
        let [read, deploy, admin] = [Role::Read, deployer(), Role::Admin]
            .map(|role| may_plan(&role, &model.fleet, &intent).err().map(|problem| problem.detail));
        assert_eq!(deploy, refusal.map(|what| format!("this token may not {what}")));
        assert!(read.is_some() && admin.is_none());
    }
}

#[test]
fn it_steers_only_deployments_of_its_own_services() {
    let mut model = Model::of("ash elm");
    model.put("web", "", "1:ash 2:ash");
    for (intent, expected) in [
        (Intent::Rebalance { max_moves: None }, false),
        (apply(&table("new", "")), true),
        (apply(&(table("web", "") + &table("db", ""))), false),
    ] {
        model.carry_out(intent);
        assert_eq!(
            may_steer(&deployer(), &model.fleet, model.fleet.operations().last().unwrap()).is_ok(),
            expected
        );
    }
}

#[test]
fn no_one_can_push_anothers_entries_out_of_the_audit_log() {
    let Model { mut fleet, now, .. } = Model::of("");
    fleet.audit(now, "admin", "made the token ci".into(), None);
    for _ in 0..20_010 {
        fleet.audit(now, "token ci", "op pause".into(), None);
    }
    assert_eq!(
        (fleet.audit_log().count(), fleet.audit_log().next().unwrap().who.as_str()),
        (20_000, "admin")
    );
}

#[test]
fn power_over_the_host_is_an_administrators_to_give_and_to_bound() {
    let web = |keys: &str| file(&format!("[service.web]\nimage = 'web:1'\n{keys}"));
    let refusal = |given: &str, wanted: &str| {
        let mut model = Model::of("ash");
        model.put("web", "", "1:ash");
        let spec = web(given).services.remove(0);
        model.fleet.set_service(state::records::Service { spec, ..model.service("web").clone() });
        let intent = Intent::Apply { file: web(wanted), prune: false, start_empty: false };
        may_plan(&deployer(), &model.fleet, &intent).err().map(|problem| problem.detail)
    };
    let bounds = [
        "cap_add = 'CHOWN'",
        "cap_drop = 'ALL'",
        "group_add = 999",
        "security_opt = 'no-new-privileges'",
        "placement.nodes = 'ash'",
    ];
    let harmless = "ulimits = { nofile = 65536, nproc = -1, memlock = 65536 }\nsysctls = 'net.core.somaxconn=9'\n\
                    tmpfs = '/run'\nread_only = true\nshm_size = '1g'\nextra_hosts = 'host=host-gateway'";
    assert_eq!(refusal("", &format!("{harmless}\n{}", bounds.join("\n"))), None);

    let key = |line: &str| format!("`{}`", line.split([' ', '.']).next().unwrap());
    for power in [
        "privileged = true",
        "cap_add = 'NET_ADMIN'",
        "cap_add = 'all'",
        "devices = '/dev/dri'",
        "gpus = 1",
        "pid = 'host'",
        "network_mode = 'host'",
        "security_opt = 'apparmor:unconfined'",
        "ulimits.memlock = -1",
        "ulimits.rtprio = { soft = 0, hard = 1 }",
        "sysctls = 'net.netfilter.nf_conntrack_max=9'",
        "mounts.'/host' = { host_path = '/', read_only = true }",
    ] {
        assert_eq!(refusal(power, &format!("{power}\ncommand = ['other']")), None, "{power}");
        for refused in [refusal("", power), refusal(power, "")] {
            assert!(refused.is_some_and(|it| it.contains(&key(power))), "{power}");
        }
        for bound in bounds.into_iter().filter(|it| key(it) != key(power)) {
            let both = format!("{power}\n{bound}");
            for refused in [refusal(power, &both), refusal(&both, power)] {
                assert!(refused.is_some_and(|it| it.contains(&key(bound))), "{both}");
            }
        }
    }
    let folder = "volumes.data = { at = '/data', host_path = '/srv' }";
    assert!(refusal(folder, &format!("{folder}\ngroup_add = 0")).is_some());
    assert!(
        refusal("mounts.'/a' = { host_path = '/a', read_only = true }", "mounts.'/a' = '/a'")
            .is_some()
    );
}
