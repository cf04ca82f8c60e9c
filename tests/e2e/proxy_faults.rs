//! Drift, other people's reloads, crashes of HAProxy, and agents killed in mid-apply.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use kit::origin::Origin;
use kit::tls::{TestCa, leaf};
use kit::{Load, Running, Signal, haproxy, http, items, service, until};
use shared::base::digest::Digest;

use crate::{BRANCHES, Paused, fleet, fleet_on};

#[test]
fn drift_is_found_reported_and_repaired_without_a_reload() {
    let Some(fleet) =
        fleet_on(&BRANCHES).map(|fleet| fleet.nodes(1).agents("drift_interval", "100ms").start())
    else {
        return;
    };
    let (ca, https) = (TestCa::new(), crate::edge::listeners(&fleet, 5));
    let certificate = ca.issue(&["web.test"]);
    fleet.write("web.pem", &certificate);
    fleet
        .apply(&format!(
            "[proxy]\nhttps = {}\ncertificates = \"web.pem\"\n{}",
            https[0].port(),
            service("web", "v1", "replicas = 3")
        ))
        .ok();
    let pids = fleet.workload_pids();
    let _no_help = Paused::new(fleet.daemon_pid("coordinator"));
    for (index, secure) in https.into_iter().enumerate() {
        let dir = fleet.proxy_dir(index);
        let (servers, routes) =
            (haproxy::servers(&dir), fs::read_to_string(dir.join("current/routes.map")).unwrap());
        let state = || crate::render_sequences::worker_state(&dir);
        let before = state();
        let path = before
            .iter()
            .find_map(|line| line.strip_prefix("certificate ")?.split(' ').next())
            .unwrap();
        for command in [
            format!("set server {} weight 1", servers[0]),
            format!("set server {} state maint", servers[1]),
            format!("set server {} addr 127.0.0.1 port 1", servers[2]),
            "add server svc.web/stray 127.0.0.1:1".into(),
            "set map current/routes.map web.test/ elsewhere".into(),
            "add map current/routes.map web.test/ twice".into(),
            "clear map current/checks.map".into(),
            format!("del ssl crt-list current/https.crtlist {path}"),
        ] {
            haproxy::admin(&dir, &command);
            kit::eventually(&command, || if state() == before { Ok(()) } else { Err(state()) });
        }
        until("another certificate is committed", || {
            haproxy::admin(&dir, &format!("set ssl cert {path} <<\n{}", ca.issue(&["web.test"])));
            haproxy::admin(&dir, &format!("commit ssl cert {path}")).contains("Success")
        });
        until("the certificate is back", || {
            ca.connect(secure, "web.test").is_ok_and(|(_, served)| served == leaf(&certificate))
        });

        fs::write(dir.join("current/routes.map"), "").unwrap();
        until("the file is back", || {
            fs::read_to_string(dir.join("current/routes.map")).is_ok_and(|now| now == routes)
        });
    }
    drop(_no_help);
    let reported =
        |proxy: &serde_json::Value| proxy["last_drift"][0] == "routes.map was changed on disk";
    fleet.status_once("it is reported", |status| items(&status["proxies"]).iter().all(reported));
    assert_eq!(fleet.workload_pids(), pids);
}

#[test]
fn a_reload_by_someone_else_or_a_crash_loses_no_route() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(1).start()) else { return };
    fleet.apply(&service("web", "v1", "")).ok();
    // These exist in the workers only as runtime changes.
    fleet.apply(&service("web", "v2", "replicas = 2\nroute = \"new.test\"")).ok();
    let (before, load) =
        (fleet.converged(), Load::mixed(&fleet.proxies(), "new.test", "/slow?100"));
    let all_differ = |key: &'static str, old: &serde_json::Value| {
        let old = items(&old["proxies"]).to_vec();
        move |status: &serde_json::Value| {
            status["converged"] == true
                && items(&status["proxies"]).iter().zip(&old).all(|(now, old)| now[key] != old[key])
        }
    };
    for proxy in items(&before["proxies"]) {
        kit::signal(proxy["master_pid"].as_u64().unwrap(), Signal::SIGUSR2);
    }
    let reloaded = fleet.status_once("each reload is noticed", all_differ("reloads", &before));
    let restart = fleet.run(&["restart", "web", "--yes"]).ok();
    assert!(!restart.stdout.contains("stopping after"), "an old worker never left: {restart:?}");
    load.finish_without_failures();

    let reloads = fleet.reloads();
    for (proxy, victim) in
        items(&reloaded["proxies"]).iter().zip(["master_pid", "worker_pid"].iter().cycle())
    {
        kit::signal(proxy[victim].as_u64().unwrap(), Signal::SIGKILL);
    }
    fleet.status_once("each HAProxy is started again", all_differ("master_pid", &reloaded));
    for proxy in fleet.proxies() {
        assert_eq!(http::get(proxy, "new.test", "/").unwrap().word(0), "v2");
    }
    assert_eq!(fleet.reloads(), reloads);
}

#[test]
fn a_new_worker_sends_nothing_to_a_replica_that_is_not_ready() {
    let Some(fleet) = fleet_on(&BRANCHES).map(|fleet| fleet.nodes(1).start()) else { return };
    // Slot 2 answers everything but its check. Its agent cannot mend or report that.
    let gate = |slot: &str| fleet.write(&format!("gate-{slot}"), "");
    let (_, gate_two) = (gate("1"), gate("2"));
    let more = format!(
        "replicas = 2\nhealth = {{ path = \"/healthz\", interval = \"1s\" }}\nenv.GATE = \"{}${{TIDEWALL_SLOT}}\"",
        fleet.path("gate-").display()
    );
    fleet.apply(&service("web", "v1", &more)).ok();
    let _unaware = Paused::new(fleet.daemon_pid("node-1"));
    fs::remove_file(gate_two).unwrap();
    for index in 0..fleet.proxies().len() {
        until("HAProxy has it down", || {
            haproxy::admin(&fleet.proxy_dir(index), "show stat svc.web 4 -1").contains(",DOWN")
        });
    }
    let load = Load::of(
        &fleet.proxies(),
        "web.test",
        &[("GET", "/env?TIDEWALL_SLOT"), ("POST", "/env?TIDEWALL_SLOT")],
    );
    for round in 0..3 {
        fleet.apply(&format!("[proxy]\nsnippets.global = \"maxconn 90{round}\"")).ok();
    }
    assert_eq!(load.finish_without_failures().versions.keys().collect::<Vec<_>>(), ["1"]);
}

#[test]
fn a_render_that_passes_the_check_and_fails_to_load_is_taken_back() {
    for branch in BRANCHES {
        a_failed_load_is_taken_back(branch);
    }
}

fn a_failed_load_is_taken_back(branch: &str) {
    let Some(fleet) = fleet_on(&[branch]).map(|fleet| fleet.nodes(1).start()) else { return };
    fleet.apply(&service("web", "v1", "")).ok();
    let (pids, main) = (fleet.workload_pids(), || {
        fs::read_to_string(fleet.proxy_dir(0).join("current/00-main.cfg")).unwrap()
    });
    let before = main();
    // `haproxy -c` binds nothing, and a snippet's sockets are not in the render's record.
    let file = "[proxy]\nsnippets.global = \"stats socket /absent/folder/socket\"";
    fleet.apply(file).exits(1).says("the reload failed").says("/absent/folder/socket");
    assert_eq!((main(), fleet.workload_pids()), (before, pids));
    assert_eq!(fleet.get("web.test", "/").status, 200);
}

#[test]
fn a_master_that_dies_in_a_reload_is_not_waited_for() {
    let Some(fleet) = fleet_on(&["2.6"]).map(|fleet| fleet.nodes(1).start()) else { return };
    fleet.apply(&service("web", "v1", "")).ok();
    // Here the master itself loads the script. `haproxy -c` has no such variable.
    let script = "if os.getenv('HAPROXY_MWORKER_REEXEC') then os.execute('kill -KILL $PPID') end";
    fs::write(fleet.path("fatal.lua"), script).unwrap();
    let file =
        format!("[proxy]\nsnippets.global = 'lua-load {}'", fleet.path("fatal.lua").display());
    fleet.apply(&file).exits(1).says("the reload failed, and HAProxy exited");
    kit::until("it serves again", || {
        kit::http::get(fleet.proxy(0), "web.test", "/").is_ok_and(|it| it.status == 200)
    });
}

/// The round that the files in force are of. Panics unless they load, and are all of one render.
fn round_on_disk(dir: &Path, program: &Path) -> String {
    let check =
        Command::new(program).args(["-c", "-f", "current"]).current_dir(dir).output().unwrap();
    assert!(check.status.success(), "{}", String::from_utf8_lossy(&check.stderr));
    let manifest: serde_json::Value =
        files::disk::load(&dir.join("current/.manifest")).unwrap().unwrap();
    let read = |name: &str| fs::read_to_string(dir.join("current").join(name)).unwrap();
    let mut text = String::new();
    for entry in items(&manifest["files"]) {
        let content = read(entry[0].as_str().unwrap());
        assert_eq!(Digest::of(&content).to_string(), entry[1]);
        text += &content;
    }
    // The round is in a route and in a weight, which are in different files.
    let round =
        read("routes.map").split_once("round-").unwrap().1.split('.').next().unwrap().to_owned();
    assert!(text.contains(&format!(" weight {} ", round.parse::<u32>().unwrap() % 200 + 1)));
    round
}

/// strace kills the agent as a thread of it enters the Nth call of one kind, for each N that an apply reaches.
fn kill_the_agent_at_every_step(branch: &str, reloading: bool) {
    let Some(program) = haproxy::branch(branch) else { return };
    let fleet = fleet().nodes(0).haproxies(std::slice::from_ref(&program)).start();
    let origin = Origin::start("origin", None);
    let file = |round: u32| {
        let proxy = if reloading {
            format!("[proxy]\ntimeouts.client = \"{}s\"\n", 100 + round)
        } else {
            String::new()
        };
        let external = format!(
            "external = {{ address = \"{}\", weight = {} }}",
            origin.address,
            round % 200 + 1
        );
        format!("{proxy}[service.web]\nroute = [\"web.test\", \"round-{round}.test\"]\n{external}")
    };
    fleet.apply(&file(0)).ok();
    let (reloads, load) =
        (fleet.reloads()[0], Load::of(&fleet.proxies(), "web.test", &[("POST", "/")]));
    let (mut round, mut kills) = (0, 0);
    for calls in [
        "?mkdir,mkdirat",
        "linkat",
        "write",
        "fdatasync",
        "fsync",
        "?symlink,symlinkat",
        "?rename,?renameat,renameat2",
        "sendto",
    ] {
        for nth in 1.. {
            round += 1;
            let (agent, no_restart) = (fleet.daemon_pid("edge-1"), Paused::new(fleet.dev_pid()));
            let kill = format!("inject={calls}:signal=KILL:when={nth}");
            let Some(strace) = attach(agent, &["-e", &kill]) else { return };
            let mut apply = fleet.start_apply(&file(round));
            until("the agent is dead or the apply done", || {
                !kit::is_running(agent) || apply.has_ended()
            });
            drop(strace);
            let killed = !kit::is_running(agent);
            let on_disk = round_on_disk(&fleet.proxy_dir(0), &program);
            assert!(
                [round - 1, round].map(|round| round.to_string()).contains(&on_disk),
                "{calls} {nth}"
            );
            drop(no_restart);
            apply.wait().ok();
            assert_eq!(fleet.get(&format!("round-{round}.test"), "/").status, 200, "{calls} {nth}");
            fleet.converged();
            kills += u32::from(killed);
            if !killed {
                break;
            }
        }
    }
    assert!(kills >= 20, "only {kills} steps were reached");
    assert_eq!(fleet.reloads()[0] - reloads, if reloading { round.into() } else { 0 });
    load.finish_without_failures();
}

struct Tracer(Running);

impl Drop for Tracer {
    /// After SIGTERM, strace can wait for ever for a process that is just dying.
    fn drop(&mut self) {
        if !self.0.has_ended() {
            kit::signal(self.0.pid(), Signal::SIGKILL);
        }
    }
}

fn attach(pid: u64, fault: &[&str]) -> Option<Tracer> {
    let mut strace = Command::new("strace");
    strace.args(["-f", "-b", "execve", "-o", "/dev/null", "-p", &pid.to_string()]).args(fault);
    let mut strace = Running::start(strace);
    until("strace has tried to attach", || {
        strace.so_far().stderr.contains("attached") || strace.has_ended()
    });
    if strace.so_far().stderr.contains("attached") {
        return Some(Tracer(strace));
    }
    assert!(std::env::var_os("CI").is_none(), "{:?}", strace.so_far());
    let _ = writeln!(
        std::io::stderr(),
        "SKIPPED: making an agent's system calls fail needs the right to use ptrace"
    );
    None
}

#[test]
fn a_render_is_not_acknowledged_while_its_switch_cannot_be_synced() {
    let (fleet, origin) = (fleet().nodes(0).start(), Origin::start("origin", None));
    let file =
        |host| format!("[service.web]\nroute = \"{host}\"\nexternal = \"{}\"", origin.address);
    fleet.apply(&file("old.test")).ok();
    let dir = fleet.proxy_dir(0);
    let fault = ["-e", "inject=fsync:error=EIO", "-P", dir.to_str().unwrap()];
    let Some(strace) = attach(fleet.daemon_pid("edge-1"), &fault) else { return };

    let mut apply = fleet.start_apply(&file("new.test"));
    let log = || fs::read_to_string(fleet.path("fleet/edge-1/output.log")).unwrap();
    until("it has been tried three times", || {
        log().matches("was not taken: cannot sync").count() >= 3 || apply.has_ended()
    });
    assert!(!apply.has_ended(), "{:?}", apply.so_far());
    assert_eq!(fleet.status()["proxies"][0]["in_sync"], false);
    // Whichever render a loss of power would bring back is still whole.
    let routes = fs::read_dir(dir.join("renders")).unwrap().flatten();
    let routes: String =
        routes.map(|it| fs::read_to_string(it.path().join("routes.map")).unwrap()).collect();
    assert!(routes.contains("old.test") && routes.contains("new.test"), "{routes}");

    drop(strace);
    apply.wait().ok();
    assert_eq!(fleet.get("new.test", "/").status, 200);
}

#[test]
fn killing_the_agent_at_every_step_of_a_runtime_apply() {
    kill_the_agent_at_every_step("3.4", false);
}

#[test]
fn killing_the_agent_at_every_step_of_a_reloading_apply() {
    kill_the_agent_at_every_step("2.6", true);
}
