//! The commands of docs/install.md, as they stand on the page.

use kit::hosts::Hosts;

use super::{replicas, settled};
use crate::each;

/// The page's one placeholder.
const TOKEN: &str = "tw1.…";

/// The shell commands of one section.
pub fn blocks_under(heading: &str) -> Vec<String> {
    let page = std::fs::read_to_string(kit::repository().join("docs/install.md")).unwrap();
    let section = page.split("\n## ").find(|it| it.starts_with(heading)).unwrap();
    section.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap().into()).collect()
}

/// Returns the command that `init` has printed.
pub fn follow(hosts: &Hosts) -> String {
    let (mut printed, mut join) = (String::new(), String::new());
    for block in blocks_under("By hand") {
        let (place, commands) = block.split_once('\n').unwrap();
        let place = match place {
            "# On every host:" => hosts.all(),
            "# On the first host:" => &hosts.all()[..1],
            "# On each other host:" => &hosts.all()[1..],
            other => panic!("{other:?} does not say where to run the commands"),
        };
        let mut commands = commands.to_owned();
        if commands.contains(TOKEN) {
            let token = printed.split_whitespace().find(|word| word.starts_with("tw1.")).unwrap();
            commands = commands.replace(TOKEN, token);
            assert!(printed.contains(&commands), "`init` did not print {commands}: {printed}");
            join = commands.trim().to_owned();
        }
        for host in place.iter() {
            printed += &host.sh(&commands).stdout;
        }
    }
    assert!(printed.contains("v1 from hello/"), "{printed}");
    assert!(printed.contains("this edge reaches replicas on 3 workers"), "{printed}");
    assert_eq!(each(&settled(hosts)["nodes"], "name"), ["host-1", "host-2", "host-3"]);

    let first = &hosts[0];
    first.sh("zcat /usr/share/man/man1/tidewall-node-drain.1.gz").says("stop\\-persistent");
    let complete = ". /usr/share/bash-completion/completions/tidewall
        COMP_WORDS=(tidewall doc) COMP_CWORD=1; _tidewall tidewall doc tidewall; echo $COMPREPLY";
    assert_eq!(first.sh(complete).stdout, "doctor\n");
    join
}

pub fn repeating_it_changes_nothing(hosts: &Hosts, join: &str) {
    let facts = || {
        let script = "systemctl show -p InvocationID tidewall-agent tidewall-coordinator; cat /etc/tidewall/*.toml";
        let on_hosts: Vec<_> = hosts.all().iter().map(|host| host.sh(script).stdout).collect();
        let status = settled(hosts);
        (on_hosts, replicas(&status), each(&status["nodes"], "id").join(" "))
    };
    let before = facts();
    assert_eq!(hosts[0].sh("tidewall init --json").json()["node"], "host-1");
    hosts[1].sh(join).says("host-2 (worker)");
    // As when cloud-init runs again, long after its token has expired.
    let expired = hosts[0].sh("tidewall token create --valid-for 1ms").stdout;
    hosts[1].sh(&format!("TIDEWALL_JOIN_TOKEN={} tidewall join 10.0.0.1:7400", expired.trim()));

    let foreign = format!("tidewall join 10.0.0.1 --token tw1.{}.00", "0".repeat(64));
    hosts[1].try_sh(&foreign).exits(1).says("in another fleet");
    hosts[1].try_sh(&format!("{join} --name other")).exits(1).says("under the name host-2");
    hosts[1].try_sh(&(join.replace(":7400", ":7") + " --wait 0")).exits(1).says("10.0.0.1:7 ");
    hosts[1].try_sh("tidewall join 10.0.0.1 --token nonsense").exits(2).says("not a join token");
    hosts[1].try_sh("tidewall init").exits(1).says("a node of a fleet already");
    hosts[0].try_sh("tidewall init --address 127.0.0.1").exits(1).says("is at 10.0.0.1");
    hosts[0].try_sh("setpriv --reuid nobody tidewall init").exits(1).says("as root");
    assert_eq!(facts(), before);
}
