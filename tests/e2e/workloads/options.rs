//! A container's options, the host's own mounts, and how a container is stopped, on the real Docker Engine.

use kit::docker::{self, Image};

use crate::{fleet, run, text};

const WEB: &str = r#"
replicas = 2
route = "web.test"
health.image = true
working_dir = "/bin"
hostname = "shop"
shm_size = "3m"
ulimits.nofile = { soft = 500, hard = 600 }
tmpfs = "/run:size=1m"
read_only = true
sysctls = { "net.core.somaxconn" = 777, "kernel.msgmax" = 4321 }
cap_drop = "ALL"
cap_add = "CAP_KILL"
devices = "/dev/zero:/dev/blank:r"
security_opt = "no-new-privileges:true"
group_add = 4242
extra_hosts = { "db.test" = "127.0.0.9" }
dns = "127.0.0.53"
tty = true
stdin_open = true
"#;

const LOOK: &str = "pwd; hostname; ulimit -n; id -G; ls /dev/blank; touch /new /seen/new; cat /seen/note; \
    cd /proc; cat mounts self/status sys/net/core/somaxconn sys/kernel/msgmax /etc/hosts /etc/resolv.conf";

#[test]
fn a_container_has_its_options_and_mounts_and_is_not_waited_for_in_vain() {
    if !docker::is_available() {
        return;
    }
    let image = Image::of_workload(
        "v1",
        "RUN [\"/bin/busybox\", \"--install\", \"-s\", \"/bin\"]\nHEALTHCHECK CMD test -e /seen/note",
    );
    let fleet = fleet().nodes(1).start();
    let shared = fleet.path("shared");
    // With this grace time, one that is left to wait it out fails the test.
    let service = |name: &str, more: &str| {
        format!(
            "[service.{name}]\nimage.local = {:?}\nstop_grace = '1h'\n{more}\n\
             mounts.'/out' = {shared:?}\nmounts.'/seen' = {{ host_path = {shared:?}, read_only = true }}\n",
            image.name
        )
    };
    let missing = format!("the host has no {} to mount at /out", shared.display());
    fleet.apply(&service("web", WEB)).exits(1).says(&missing);
    std::fs::create_dir(&shared).expect("nothing has made it");
    let unwell = fleet.apply(&service("web", &format!("{WEB}update.deadline = '3s'"))).exits(1);
    unwell.says("test -e /seen/note\" ended with status 1");

    fleet.write("shared/note", "from the host\n");
    let worker = |name: &str, more: &str, script: &str| {
        let health = "health = { min_uptime = '0s', command = ['test', '-e', '/up'] }";
        service(
            name,
            &format!("port = false\n{health}\n{more}\ncommand = {}", super::shell(script)),
        )
    };
    let polite = "(trap 'sleep 0.3; echo child >>/out/ends; exit' TERM; : >/up; while :; do sleep 0.1; done)";
    let file = [
        // With `uses`, another container holds its network.
        service("web", &format!("{WEB}uses = 'bare'")),
        service("bare", "route = 'bare.test'\nnetwork_mode = 'host'\npid = 'host'"),
        worker("wrapped", "", &format!("{polite}; echo next >>/out/ends")),
        // Docker's init takes signals by `sigtimedwait`. Only if it hears does the `sleep` end.
        worker("heard", "init = true", "(trap '' TERM; : >/up; sleep 4000) & wait"),
        kit::service("plain", "v1", &format!("mounts.seen = {shared:?}")),
    ];
    fleet.apply(&file.concat()).ok();

    let seen = fleet.run(&["exec", "web", "--", "sh", "-c", LOOK]).ok();
    let facts = [
        "/bin\nshop\n500\n0 4242\n/dev/blank\nfrom the host\n",
        "touch: /new: Read-only",
        "/seen/new: Read-only",
        "size=3072k",
        "tmpfs /run tmpfs",
        "CapEff:\t0000000000000020",
        "NoNewPrivs:\t1",
        "\n777\n4321\n",
        "127.0.0.9\tdb.test",
        "nameserver 127.0.0.53",
    ];
    facts.into_iter().fold(seen, kit::Run::says);
    run(&fleet, "logs web").ok().says("v1 is starting\n");
    assert_eq!(fleet.get("plain.test", "/read?seen/note").body, "from the host\n");

    let bare = fleet.replicas("bare").remove(0);
    let get = |path| fleet.get("bare.test", path).body;
    assert_eq!(format!("{}:{}", get("/env?HOST"), get("/env?PORT")), text(&bare["address"]));
    assert_eq!(fleet.get("bare.test", "/").word(3), bare["pid"].to_string());

    fleet.write("fleet.toml", "");
    let removal = run(&fleet, "apply --prune --yes").ok();
    assert!(!removal.stdout.contains("killed"), "{removal:?}");
    assert_eq!(super::lines_of(&fleet, "shared/ends"), ["child"]);
    assert!(shared.join("note").exists());
}
