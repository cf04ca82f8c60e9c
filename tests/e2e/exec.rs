//! Commands within replicas, through pipes and on a terminal.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::{Child, Command};

use kit::{DevFleet, Running, Signal, until};
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};
use serde_json::{Value, json};

use crate::daemon::{Daemon, Proof};
use crate::logs::{await_output, script};
use crate::{each, fleet, run, text};

fn sh(fleet: &DevFleet, target: &str, script: &str) -> Command {
    fleet.command(&["exec", target, "--", "sh", "-c", script])
}

fn finished(command: Command) -> kit::Run {
    Running::start(command).wait()
}

/// A duration for `sleep` by which the host's process list shows this one.
fn unique_seconds() -> String {
    format!("9{:06}", files::random::random_bits() % 1_000_000)
}

fn sleepers(seconds: &str) -> usize {
    let lines =
        fs::read_dir("/proc").unwrap().flatten().map(|it| fs::read(it.path().join("cmdline")));
    lines.flatten().filter(|line| *line == format!("/bin/sleep\0{seconds}\0").as_bytes()).count()
}

/// With a child that ignores SIGHUP. Returns how to find both.
fn lasting(fleet: &DevFleet, target: &str) -> (Running, String) {
    let seconds = unique_seconds();
    let script = format!("trap '' HUP; /bin/sleep {seconds} & /bin/sleep {seconds}; true");
    let command = Running::start(sh(fleet, target, &script));
    until("both sleep", || sleepers(&seconds) == 2);
    (command, seconds)
}

/// A command on a terminal of its own, as a person would run it.
struct Console {
    master: File,
    client: Child,
    unread: String,
}

impl Console {
    fn open(command: &Command) -> Self {
        let nix::pty::OpenptyResult { master, slave } = nix::pty::openpty(None, None).unwrap();
        for end in [&master, &slave] {
            fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).unwrap();
        }
        fcntl(&master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        let master = File::from(master);
        resize(&master, 31, 101);
        let mut session = Command::new("setsid");
        session.arg("--ctty").arg(command.get_program()).args(command.get_args());
        session.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        session.env("TERM", "vt220").stdin(slave.try_clone().unwrap());
        let client = session.stdout(slave.try_clone().unwrap()).stderr(slave).spawn().unwrap();
        Self { master, client, unread: String::new() }
    }

    fn types(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    #[track_caller]
    fn shows(&mut self, wanted: &str) {
        self.unread = kit::eventually(wanted, || {
            let mut bytes = Vec::new();
            let _ = self.master.read_to_end(&mut bytes);
            self.unread += &String::from_utf8_lossy(&bytes);
            self.unread.split_once(wanted).map(|(_, rest)| rest.into()).ok_or(self.unread.clone())
        });
    }

    fn is_raw(&self) -> bool {
        !tcgetattr(&self.master).unwrap().local_modes.contains(LocalModes::ICANON)
    }

    #[track_caller]
    fn exit_code(&mut self) -> Option<i32> {
        kit::eventually("it ends", || self.client.try_wait().unwrap().ok_or("it runs")).code()
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        let _ = (self.client.kill(), self.client.wait());
    }
}

fn resize(terminal: &File, ws_row: u16, ws_col: u16) {
    tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}

fn works_through_pipes(fleet: &DevFleet) {
    let ended = finished(sh(fleet, "app/2", "echo $TIDEWALL_SLOT $MODE; echo oh >&2; exit 7"));
    assert_eq!((&*ended.stdout, &*ended.stderr, ended.code), ("2 test\n", "oh\n", Some(7)));
    assert_eq!(finished(sh(fleet, "app", "test -t 0 || echo $TIDEWALL_SLOT")).ok().stdout, "1\n");
    finished(sh(fleet, "app", "kill -9 $$")).exits(137);
    let missing = run(fleet, "exec app -- no-such-program").says("no-such-program");
    assert!(matches!(missing.code, Some(126 | 127)), "{missing:?}");

    // Far more than any buffer on the way, of every byte, in both directions at once.
    let bytes: Vec<_> =
        (0..6_000_000_u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let input = fleet.write("input", &bytes);
    let echoed = sh(fleet, "app", "cat").stdin(File::open(&input).unwrap()).output().unwrap();
    assert!(echoed.status.success() && echoed.stdout == bytes, "{:?}", echoed.status);
    let mut unread = sh(fleet, "app", "echo enough");
    unread.stdin(File::open("/dev/zero").unwrap());
    assert_eq!(finished(unread).ok().stdout, "enough\n");

    let (client, seconds) = lasting(fleet, "app");
    kit::signal(client.pid(), Signal::SIGKILL);
    until("the command has gone with its client", || sleepers(&seconds) == 0);
}

fn works_on_a_terminal(fleet: &DevFleet) {
    let mut console = Console::open(&fleet.command(&["exec", "app", "--", "sh"]));
    until("the terminal is raw", || console.is_raw());
    console.types("test -t 0 && echo $TERM $(stty size)\r");
    console.shows("vt220 31 101\r\n");
    resize(&console.master, 40, 120);
    console.types("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.02; done; echo $((6*7))\r");
    console.shows("42\r\n");

    // Ctrl-C ends the shell's job, and neither the shell nor the client.
    let seconds = unique_seconds();
    console.types(&format!("/bin/sleep {seconds}\r"));
    until("it sleeps", || sleepers(&seconds) == 1);
    console.types("\x03");
    until("it is interrupted", || sleepers(&seconds) == 0);
    console.types("exit 5\r");
    assert_eq!(console.exit_code(), Some(5));
    assert!(!console.is_raw());

    let mut console = Console::open(&sh(fleet, "app", &format!("/bin/sleep {seconds}; true")));
    until("it sleeps", || sleepers(&seconds) == 1 && console.is_raw());
    kit::signal(console.client.id().into(), Signal::SIGTERM);
    assert_eq!(console.exit_code(), Some(143));
    assert!(!console.is_raw());
    until("the command has gone with its client", || sleepers(&seconds) == 0);
}

fn ends_with_its_agent_and_with_its_replica(fleet: &DevFleet) {
    let (client, seconds) = lasting(fleet, "app");
    fleet.kill_daemons(&["node-1"]);
    client.wait().exits(1).says("the command was cut off");
    until("the command has gone with its agent", || sleepers(&seconds) == 0);
    fleet.converged();

    let (client, seconds) = lasting(fleet, "app/2");
    run(fleet, "scale app 1 --yes").ok();
    assert_ne!(client.wait().code, Some(0));
    until("the command has gone with its replica", || sleepers(&seconds) == 0);
}

#[test]
fn a_command_runs_beside_a_process() {
    let fleet = fleet().nodes(1).proxies(0).start();
    let more = "replicas = 2\nenv.MODE = 'test'";
    fleet.apply(&script("service.app", "echo mine > own; exec sleep 999", more)).ok();
    until("it is in the replica's folder", || {
        finished(sh(&fleet, "app", "cat own")).stdout == "mine\n"
    });
    assert!(!run(&fleet, "exec app -- env").ok().stdout.contains("TIDEWALL_AGENT"));
    works_through_pipes(&fleet);
    works_on_a_terminal(&fleet);

    let seconds = unique_seconds();
    finished(sh(&fleet, "app", &format!("setsid /bin/sleep {seconds} &"))).ok();
    assert_eq!(sleepers(&seconds), 0);
    let split = r"printf '\303'; sleep 0.1; printf '\251'; exit 4";
    let lines = fleet.run(&["--json", "exec", "app", "--", "sh", "-c", split]).exits(4).stdout;
    let mut lines: Vec<Value> = lines.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    assert_eq!(lines.pop(), Some(json!({ "exit_code": 4 })));
    assert_eq!(each(&lines.into(), "text").concat(), "é");
    run(&fleet, "exec app/3 -- true").exits(1).says("app has no slot 3");
    run(&fleet, "exec app").exits(2);
    ends_with_its_agent_and_with_its_replica(&fleet);
}

#[test]
fn a_token_enters_only_its_own_services_on_the_record_and_until_it_is_revoked() {
    let fleet = fleet().nodes(1).proxies(0).start();
    let idle = |table| script(table, "exec sleep 999", "");
    fleet.apply(&(idle("service.app") + &idle("service.db") + &idle("job.report"))).ok();
    let coordinator = Daemon::coordinator(&fleet);
    let token = |name: &str, role: &str| {
        let token = run(&fleet, &format!("token create --name {name} --role {role}")).ok().stdout;
        let settings =
            format!("coordinator = '{}'\ntoken = '{}'", coordinator.address, token.trim());
        fleet.write(name, settings);
        Proof::Token(token.trim().into())
    };
    let (ci, other) = (token("ci", "deploy --service app"), token("other", "deploy --service db"));
    token("viewer", "read");
    run(&fleet, "--config viewer exec app -- true").exits(1).says("may not");
    run(&fleet, "--config ci exec db -- true").exits(1).says("may not");
    run(&fleet, "exec report -- true").exits(2).says("use `tidewall run`");
    run(&fleet, "--config ci exec app -- echo hunter2").ok();
    let audit = run(&fleet, "audit --json --tail 1").ok().json();
    let entry = ["who", "action"].map(|key| text(&audit["entries"][0][key]));
    assert_eq!(entry, ["token ci", "exec in app/1 on node-1: \"echo\""]);

    let request = json!({ "id": "00000000000000aa", "command": ["cat"] }).to_string();
    let _open = coordinator.begin("POST /v1/services/app/exec", &ci, "", &request);
    let input = |proof| coordinator.status("POST /v1/exec/00000000000000aa/input", proof, "");
    until("its owner can give it input", || input(&ci) == Some(204));
    assert_eq!(input(&other), Some(404));

    let seconds = unique_seconds();
    let script = format!("echo in; /bin/sleep {seconds}");
    let client = fleet.spawn(&["--config", "ci", "exec", "app", "--", "sh", "-c", &script]);
    await_output(&client, "in\n");
    run(&fleet, "token revoke ci").ok();
    client.wait().exits(1).says("the command was cut off");
    until("the command has gone", || sleepers(&seconds) == 0);
}

#[test]
fn a_command_runs_in_a_container() {
    if !kit::docker::is_available() {
        return;
    }
    let more = "RUN [\"/bin/busybox\", \"--install\", \"-s\", \"/bin\"]\nWORKDIR /srv\nUSER 1234";
    let image = kit::docker::Image::of_workload("v1", more);
    let fleet = fleet().nodes(1).proxies(0).start();
    let more = format!(
        "image.local = '{}'\nreplicas = 2\nenv.MODE = 'test'\nstop_grace = '0s'",
        image.name
    );
    fleet.apply(&script("service.app", "exec sleep 999", &more)).ok();
    assert_eq!(finished(sh(&fleet, "app", "echo $(id -u) $PWD")).ok().stdout, "1234 /srv\n");
    // Only root can end a command that runs as another user.
    if !nix::unistd::geteuid().is_root() {
        return kit::skip("root");
    }
    works_through_pipes(&fleet);
    works_on_a_terminal(&fleet);
    ends_with_its_agent_and_with_its_replica(&fleet);
}
