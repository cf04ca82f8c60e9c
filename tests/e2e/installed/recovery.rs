//! Hosts that get another address, leave with a volume, or die.

use kit::hosts::{Host, Hosts};
use kit::network::Network;
use kit::s3::S3;
use kit::{eventually, http};

use super::{PROXY, service, settled};
use crate::each;

pub fn file(fleet_keys: &str) -> String {
    let db = service("db", "route = []\nvolumes.data = 'data'\nplacement.nodes = 'host-2'");
    format!(
        "[fleet]\nlost_after = '10s'\n{fleet_keys}\n{db}{}",
        service("web", "replicas = 3\nuses = ['db']")
    )
}

/// Through the edge, a web replica and its local proxy, until the database's count is this.
#[track_caller]
fn expect_row(hosts: &Hosts, edge: usize) {
    eventually("every web replica reaches the data", || {
        let get = |_| {
            hosts
                .network(edge)
                .within(|| http::get(PROXY, "web.test", "/call?DB/read?data/row"))
                .map(|it| it.body)
                .ok()
        };
        let answers: Vec<_> = (0..12).map(get).collect();
        if answers.iter().all(|it| it.as_deref() == Some("kept\n")) { Ok(()) } else { Err(answers) }
    });
}

fn renumber(host: &Host, old: &str, new: &str) {
    host.sh(&format!("ip address del {old}/24 dev eth0; ip address add {new}/24 dev eth0"));
}

pub fn a_node_gets_a_new_address(hosts: &Hosts) {
    let (host, before) = (&hosts[1], settled(hosts));
    host.sh("echo kept >/var/lib/tidewall/agent/volumes/db/1/data/row; chmod 644 /var/lib/tidewall/agent/volumes/db/1/data/row");
    host.try_sh("tidewall readdress --address 127.0.0.1")
        .exits(1)
        .says("first `tidewall node drain`");
    renumber(host, "10.0.0.2", "10.0.0.22");
    host.try_sh("tidewall leave --yes").exits(1).says("tidewall readdress");
    for _ in 0..2 {
        host.sh("tidewall readdress").says("the node host-2");
    }
    let after = settled(hosts);
    assert_eq!(each(&after["nodes"], "id"), each(&before["nodes"], "id"));
    assert_eq!(crate::node(&after, "host-2")["address"], "10.0.0.22:7401");
    expect_row(hosts, 0);
}

pub fn a_node_that_has_missed_a_new_ca_joins_again(hosts: &Hosts) {
    let (host, before) = (&hosts[1], settled(hosts));
    let old_token = hosts[0].sh("tidewall token create").stdout;
    host.sh("systemctl stop tidewall-agent");
    kit::until("it is silent", || {
        !crate::node(&super::status(hosts), "host-2")["problem"].is_null()
    });
    hosts[0].sh("tidewall cert rotate-ca --yes").says("host-2 missed the change of CA");
    let token = hosts[0].sh("tidewall token create").stdout;
    host.sh(&format!("tidewall join 10.0.0.1 --token {token}")).says("the node host-2");
    host.try_sh(&format!("tidewall join 10.0.0.1 --token {old_token}"))
        .exits(1)
        .says("has been replaced");
    let after = settled(hosts);
    assert_eq!(each(&after["nodes"], "id"), each(&before["nodes"], "id"));
    let of_db = |status| super::replicas(status).into_values().find(|(name, ..)| name == "db");
    assert_eq!(of_db(&after).unwrap(), of_db(&before).unwrap());
    expect_row(hosts, 0);
}

pub fn a_volume_that_has_left_is_attached_again(hosts: &Hosts, join: &str) {
    let left = hosts[1].sh("tidewall leave --yes --force --json").json();
    hosts[1].sh(&format!("! nft list table inet tidewall; {join}"));
    hosts[0].sh(&format!(
        "tidewall volume attach db/1/data --to host-2 --from {}/db/1/data --yes",
        left["kept_volumes"]
    ));
    assert_eq!(each(&settled(hosts)["volumes"], "state"), ["in_use"]);
    expect_row(hosts, 0);
}

pub fn the_first_host_gets_a_new_address(hosts: &Hosts) {
    renumber(&hosts[0], "10.0.0.1", "10.0.0.11");
    hosts[0].sh("tidewall readdress").says("running at 10.0.0.11:7400").says("the node host-1");
    settled(hosts);
    hosts[2].sh("tidewall doctor");
    expect_row(hosts, 0);
}

/// The first block of commands under that heading.
fn block(page: &str, heading: &str) -> String {
    let page = std::fs::read_to_string(kit::repository().join(page)).unwrap();
    let block = page.split_once(heading).unwrap().1.split("```").nth(1).unwrap();
    block.trim_start_matches("sh").to_owned()
}

pub fn the_backup_guide_brings_the_data_to_a_new_host(hosts: &Hosts) {
    let Some(s3) = hosts.network(2).within(|| S3::start(Network::address(2))) else { return };
    let secrets = [
        ("RESTIC_PASSWORD", "backup-password", crate::BACKUP_PASSWORD),
        ("AWS_ACCESS_KEY_ID", "s3-id", S3::KEY_ID),
        ("AWS_SECRET_ACCESS_KEY", "s3-key", S3::SECRET_KEY),
    ];
    let mut exports = format!("REPOSITORY={}\n", s3.bucket("backups"));
    for (variable, name, value) in secrets {
        hosts[0].sh(&format!("echo '{value}' | tidewall secret set {name} --yes"));
        exports += &format!("export {variable}='{value}'\n");
    }
    let backups = format!(
        "[backup]\nrepository = '{}'\npassword = 'backup-password'\n\
         secrets = {{ AWS_ACCESS_KEY_ID = 's3-id', AWS_SECRET_ACCESS_KEY = 's3-key' }}\n",
        s3.bucket("backups")
    );
    let db = service("db", "volumes.data = 'data'\nstandby = 1\nmax_freeze = '20s'");
    super::apply(hosts, &(backups + &db));
    let write = |host: usize| {
        let answer =
            hosts.network(host).within(|| http::get(PROXY, "db.test", "/count?data/count"));
        answer.map(|it| it.body).ok()
    };
    assert_eq!(write(0).as_deref(), Some("1"));
    hosts[0].sh("tidewall volume backup");
    eventually("the standby has a copy", || {
        let volume = super::status(hosts)["volumes"][0].clone();
        if volume["standbys"][0]["copied_at"].is_string() { Ok(()) } else { Err(volume) }
    });
    hosts.network(0).kill_all();
    hosts.network(1).kill_all();

    hosts[2].sh(&(exports + &block("docs/backups.md", "## After every disk is lost")));
    assert_eq!(write(2).as_deref(), Some("2"));
    hosts[2].sh("tidewall volume backup");
}

pub fn the_restore_guide_ends_with_served_traffic(hosts: &mut Hosts) {
    let block = |heading| block("docs/operations.md", heading);
    hosts[0].sh(&format!("echo 'a long passphrase' >/root/passphrase\n{}", block("## Backup")));
    let kept = ["/root/passphrase", "/root/fleet.backup"]
        .map(|path| (path, std::fs::read(hosts[0].path(path)).unwrap()));
    hosts.network(0).kill_all();

    // Pasted into a shell, which goes on after a failure.
    let (host, guide) = (&hosts[3], format!("set +e\n{}", block("## Restore")));
    assert_ne!(host.try_sh(&guide).code, Some(0));
    host.sh("test ! -e /var/lib/tidewall/coordinator/ca.key");
    for (path, bytes) in kept.iter() {
        std::fs::write(host.path(path), bytes).unwrap();
    }
    host.sh(&guide);
    expect_row(hosts, 3);
    let status = eventually("it has converged", || {
        Some(host.sh("tidewall status --json").json())
            .filter(|it| it["converged"] == true)
            .ok_or(())
    });
    assert_eq!(each(&status["nodes"], "name"), ["host-2", "host-3", "host-4"]);
}
