//! `tidewall up`, from a laptop to hosts that have nothing but sshd.

mod first_release;
mod world;

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::time::Instant;

use kit::hosts::{Hosts, Root};
use kit::network::{Network, Uplink};
use kit::{Running, eventually, items};
use world::{Servers, User, await_output, finish};

use super::guide::blocks_under;
use crate::{BINARY, each, text};

const SITE: &str = "hello.example.com";
const QUESTION: &str = "[y/N]";
/// The third host and the laptop are at home. The fourth joins later.
const UPLINKS: [Uplink; 5] =
    [Uplink::Public, Uplink::Public, Uplink::Nat(1), Uplink::OneToOne, Uplink::Nat(1)];

#[test]
fn a_laptop_follows_the_guide_from_blank_hosts_to_https() {
    let Some(network) = Network::internet(&UPLINKS) else { return };
    let Some(hosts) = Hosts::boot_on(network, Root::Blank) else { return };
    let mut servers = Servers::with_archive(&hosts, [203, 0, 113, 100].into());
    let user = User::on(&hosts[4]);
    let _pebble =
        servers.add_pebble(&hosts, &hosts[0], user.host, SITE, hosts.wiring().own_address(0));
    for (index, name) in ["a", "b", "c"].into_iter().enumerate() {
        hosts[index].sh("hostname debian");
        for program in ["haproxy", "nft", "restic", "rsync", "wg", "wireguard-go", "tidewall"] {
            hosts[index].try_sh(&format!("command -v {program}")).exits(1);
        }
        let address = hosts.wiring().own_address(index);
        user.give(&hosts[index], &address.to_string());
        user.sh(&format!("printf 'Host {name}\\n HostName {address}\\n' >>.ssh/config")).ok();
    }
    user.sh("printf 'Host b\\n ProxyJump root@a\\n' >>.ssh/config").ok();

    follow_the_guide(&user);
    a_second_run_changes_nothing(&hosts, &user);
    a_host_is_added_through_sudo_while_another_is_left_out(&hosts, &user);
    both_packages_have_the_same_files(&hosts);
    a_closed_port_is_reached_through_ssh(&hosts, &user);
}

fn follow_the_guide(user: &User) {
    let commands = blocks_under("From blank hosts to HTTPS").concat();
    let readme = fs::read_to_string(kit::repository().join("README.md")).unwrap();
    let first_screen: String = readme.split_inclusive('\n').take(24).collect();
    for line in commands.lines() {
        assert!(first_screen.contains(line), "the README does not begin with {line}");
    }

    let began = Instant::now();
    let run = finish(user.start_typing(&commands, &[QUESTION, "y", QUESTION, "y"])).ok();
    println!("{}\nFrom blank hosts to HTTPS in {:.0?}", run.stdout, began.elapsed());
    run.says("join, from behind NAT")
        .says("Apply this plan to the fleet a?")
        .says("v1 from hello/");

    let status = user.sh("tidewall status --json").ok().json();
    assert_eq!(each(&status["nodes"], "name"), ["a", "b", "c"]);
    let answers = user.sh(&format!("for _ in $(seq 60); do curl -fsS https://{SITE}; done")).ok();
    answers.says(" on a\n").says(" on b\n").says(" on c\n");
    assert_eq!(user.sh("find .config/tidewall -perm /077").ok().stdout, "");
}

/// All that would show a restart, an installation or an edit.
fn traces(hosts: &Hosts, user: &User) -> Vec<String> {
    let script = "systemctl show -p InvocationID 'tidewall-*.service' | sort
        stat -c '%n %y' /var/lib/dpkg/status /etc/tidewall/*.toml; ls /var/tmp | grep -c tidewall-up || true";
    let own =
        user.sh("find .config -type f -printf '%p %T@\\n' | sort; tidewall audit --json").ok();
    hosts.all()[..3].iter().map(|host| host.sh(script).stdout).chain([own.stdout]).collect()
}

fn a_second_run_changes_nothing(hosts: &Hosts, user: &User) {
    let logins = || hosts[2].sh("journalctl --sync; journalctl -u ssh | grep -c Accepted").stdout;
    assert_eq!(logins(), "1\n");
    let before = traces(hosts, user);
    assert!(before[..3].iter().all(|it| it.ends_with("\n0\n")), "a package is left: {before:?}");
    user.sh("tidewall up root@a root@b root@c").ok().says("No changes");
    user.sh("tidewall up root@b --yes").exits(1).says("name the host of that fleet's coordinator");
    user.sh("tidewall up root@b --context a").ok().says("No changes");
    assert_eq!(traces(hosts, user), before);
}

fn build_the_package(user: &User) -> String {
    let mut build = Command::new(kit::repository().join("scripts/build-deb"));
    let out = tempfile::tempdir().unwrap();
    build.arg(BINARY).arg(out.path()).env("DPKG_DEB_COMPRESSOR_TYPE", "none");
    let package = Running::start(build).wait().ok().stdout;
    fs::copy(package.trim(), user.host.path("/home/me/built.deb")).unwrap();
    "built.deb".into()
}

fn a_host_is_added_through_sudo_while_another_is_left_out(hosts: &Hosts, user: &User) {
    let package = build_the_package(user);
    let (new, public) = (&hosts[3], hosts.wiring().outer_address(3));
    new.sh("useradd --create-home --shell /bin/tcsh --groups sudo admin; echo \"admin:it's secret\" | chpasswd
        printf 'Welcome, with no end of line' >/etc/banner; echo 'echo -n Hello' >/home/admin/.tcshrc
        echo 'Banner /etc/banner' >/etc/ssh/sshd_config.d/banner.conf; systemctl reload ssh");
    let closed = format!("ssh://root@{}:2222", hosts.wiring().own_address(0));
    let up = format!(
        "tidewall up admin@{public} {closed} --context a --package {package} --edge {public}"
    );
    user.sh(&format!("{up} --dry-run")).exits(1).says("its host key has not been accepted");

    let before = traces(hosts, user);
    let lock = "import fcntl, time; file = open('/var/lib/dpkg/lock-frontend', 'w'); fcntl.lockf(file, fcntl.LOCK_EX); time.sleep(900)";
    new.sh(&format!("systemd-run --unit other-apt python3 -c \"{lock}\""));
    let dialogue = [
        ["continue connecting", "yes"],
        ["'s password:", "it's secret"],
        ["Password for sudo", "wrong"],
        ["That was wrong. Password", "it's secret"],
        [QUESTION, "y"],
    ];
    let mut running = user.start_typing(&up, dialogue.as_flattened());
    await_output(&mut running, |run| run.stdout.contains("once another apt has ended"));
    new.sh("systemctl stop other-apt");
    let run = finish(running).exits(1).says("1 of 3 hosts").says("port 2222: Connection refused");
    println!("{}", run.stdout);
    assert!(!run.says(&format!("join, to be reached at {public}")).stdout.contains("secret"));
    assert_eq!(traces(hosts, user)[..3], before[..3]);

    let fetch = format!("curl -fsS --resolve {SITE}:443:{public} https://{SITE}");
    eventually("the new edge serves from behind NAT too", || {
        let run = user.sh(&fetch);
        if run.stdout.ends_with(" on c\n") { Ok(()) } else { Err(run) }
    });
    // sudo logs each command line that it runs.
    let journal = new.sh("journalctl --sync; journalctl").says("COMMAND=").stdout;
    assert!(!journal.contains("tw1.") && !journal.contains("it's secret"), "{journal}");
}

/// The first host has the one that the binary has made of itself.
fn both_packages_have_the_same_files(hosts: &Hosts) {
    let script = "dpkg --verify tidewall; dpkg-query -W -f '${Version} ${Recommends}\\n' tidewall
        cd /var/lib/dpkg/info; md5sum tidewall.p*; stat -c '%n %a' tidewall.p*
        dpkg -L tidewall | grep '^/usr' | grep -v /doc/ | xargs stat -c '%n %a %U'
        grep -v '/doc/\\|/man/' tidewall.md5sums";
    let [own, built] =
        [0, 3].map(|at| BTreeSet::from_iter(hosts[at].sh(script).stdout.lines().map(String::from)));
    assert!(own.iter().any(|it| it.contains("tidewall-agent.service")), "{own:?}");
    assert_eq!(Vec::from_iter(own.symmetric_difference(&built)), Vec::<&String>::new());
}

fn a_closed_port_is_reached_through_ssh(hosts: &Hosts, user: &User) {
    // The host at home loses its way there too, so this comes last.
    let home = hosts.wiring().outer_address(4);
    let chain = "chain in { type filter hook input priority -10; ip saddr HOME tcp dport 7400 reject with tcp reset; }";
    hosts[0].sh(&format!(
        "nft 'table ip provider {{ {}; }}'",
        chain.replace("HOME", &home.to_string())
    ));
    user.sh("tidewall status").exits(1);
    user.sh("tidewall up root@a").ok().says("through SSH");
    user.sh("tidewall plan examples/hello/https.toml --var host=hello.example.com")
        .ok()
        .says("Fleet a (");
    let listed = user.sh("tidewall context ls --json").ok().json();
    assert_eq!(
        items(&listed["contexts"]).iter().map(|it| text(&it["ssh"])).collect::<Vec<_>>(),
        ["root@a"]
    );
    // A command that runs for long outlives its first connection.
    let mut logs = user.start("echo $$ >logs.pid; exec tidewall logs hello --follow");
    await_output(&mut logs, |run| run.stdout.contains("listening"));
    user.sh(r#"kill $(grep -slx "PPid:.$(cat logs.pid)" /proc/[0-9]*/status | cut -d / -f 3)"#)
        .ok();
    let fetch = format!("curl -fsS https://{SITE}/afterwards");
    eventually("the logs go on", || {
        user.sh(&fetch);
        Some(logs.so_far()).filter(|run| !run.stdout.contains("/afterwards")).map_or(Ok(()), Err)
    });
    user.sh("kill $(cat logs.pid)").ok();
    finish(logs);
    eventually("no ssh is left", || {
        let run = user.host.try_sh("grep -sx ssh /proc/*/comm");
        if run.stdout.is_empty() { Ok(()) } else { Err(run) }
    });
}
