//! Each service is a user of its own.

use kit::eventually;
use kit::hosts::Hosts;

use super::{apply, replicas, settled};

/// Says which of the listed paths it may read or write, then stays.
const LOOK: &str = r#"
    id -un; id -Gn
    for path in $(cat /run/paths); do if test -r "$path" || test -w "$path"; then echo "open $path"; fi; done
    ls -A /tmp /var/tmp /dev/shm | grep theirs
touch own data/own /tmp/own && echo wrote
    exec sleep infinity
"#;

pub fn a_service_reaches_only_what_is_its_own(hosts: &Hosts) {
    let (host, status) = (&hosts[0], settled(hosts));
    let all = replicas(&status);
    let (web, (.., pid)) = all.iter().find(|(_, it)| it.0 == "web" && it.1 == "host-1").unwrap();
    let slot = &kit::DevFleet::replicas_in(&status, "web")
        .into_iter()
        .find(|it| it["id"] == **web)
        .unwrap()["slot"];
    let user_of = |pid: u64| host.sh(&format!("stat -c %U /proc/{pid}/")).stdout;
    assert_eq!(user_of(*pid), "tw-web\n");
    assert_eq!(user_of(status["proxies"][0]["worker_pid"].as_u64().unwrap()), "tidewall-haproxy\n");

    let inside = host.sh("tidewall exec web -- sh -c 'id -un; umask; test -O workload'").stdout;
    assert_eq!(inside, "tw-web\n0022\n");
    let on_terminal = "script -qec \"tidewall exec web -- sh -c 'stat -c %U \\$(tty)'\" /dev/null";
    host.sh(on_terminal).says("tw-web");

    // Whoever reaches the socket by which old workers forward can claim any address.
    let forward_as = |user: &str| {
        host.try_sh(&format!(
"printf 'PROXY TCP4 192.0.2.7 192.0.2.1 1 80\\r\\nGET /?echo HTTP/1.0\\r\\nhost: web.test\\r\\n\\r\\n' |
setpriv --reuid {user} --regid {user} --clear-groups perl -MIO::Socket::UNIX -e '
$s = IO::Socket::UNIX->new(shift) or die $!; print $s <STDIN>; print <$s>' /var/lib/tidewall/agent/proxy/next.sock"
))
    };
    forward_as("tidewall-haproxy").ok().says("x-forwarded-for: 192.0.2.7");
    forward_as("tw-web").says("Permission denied");
    let mut idle = hosts.network(0).within(|| kit::http::Connection::open(super::PROXY)).unwrap();
    assert_eq!(idle.request("GET", "web.test", "/", "").unwrap().status, 200);
    host.sh("systemctl reload tidewall-haproxy");
    let worker = &status["proxies"][0]["worker_pid"];
    eventually("the worker is old", || {
        let now = super::status(hosts);
        kit::items(&now["proxies"][0]["old_worker_pids"]).contains(worker).then_some(()).ok_or(now)
    });
    assert_eq!(idle.request("POST", "web.test", "/", "x").unwrap().status, 200);

    // Every file and socket that the two daemons have, and one that is open to all.
    let paths = host.sh("find /var/lib/tidewall -mindepth 1 ! -type l; echo /etc/passwd").stdout;
    for part in [
        "membership.json",
        "master.sock",
        "next.sock",
        "next-calls.sock",
        "ca.key",
        &format!("{web}/work/workload"),
    ] {
        assert!(paths.contains(part), "{part}: {paths}");
    }
    let shared_folders = "/tmp /var/tmp /dev/shm";
    host.sh(&format!("for dir in {shared_folders}; do tidewall exec web/{slot} -- touch $dir/theirs; test ! -e $dir/theirs; done"));
    host.sh("mkdir '/tmp/a 100% shared'; touch '/tmp/a 100% shared/mark'");
    let name = "a-service-whose-name-is-too-long-for-a-user";
    let command = serde_json::json!(["sh", "-c", LOOK]);
    std::fs::write(host.path("/run/paths"), &paths).unwrap();
    host.sh("chmod 644 /run/paths; tidewall node label host-1 --set first=yes --yes");
    apply(
        hosts,
        &format!(
            "[service.{name}]\ncommand = {command}\nport = false\nvolumes = {{ data = 'data', host = {{ at = 'host', host_path = '/tmp/a 100% shared' }} }}\n\
             placement.labels.first = 'yes'\n\
             health = {{ min_uptime = '0s', command = ['sh', '-c', 'test -O own && test -O data/own && test -O /tmp/own && test -e host/mark'] }}\n"
        ),
    );
    let said = eventually("it has looked", || {
        let logs = host.sh(&format!("tidewall logs {name} --json")).json();
        let lines: Vec<_> =
            crate::each(&logs["lines"], "text").into_iter().map(String::from).collect();
        if lines.iter().any(|line| line == "wrote") { Ok(lines) } else { Err(lines) }
    });
    assert!(said[0].starts_with("tw-a-service") && said[0].len() == 31, "{said:?}");
    assert_eq!(said[1..], [&said[0], "open /etc/passwd", "wrote"]);
    host.sh("setpriv --reuid tw-web --regid tw-web --clear-groups sh -c '! ls \"$0\"' /var/lib/tidewall/agent/volumes/*/1/data");
    host.sh(&format!("tidewall rm {name} --yes; tidewall volume purge {name} --yes"));
}
