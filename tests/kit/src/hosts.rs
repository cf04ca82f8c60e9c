//! Debian hosts that boot with systemd, each in a container on the test's own network.
//!
//! `scripts/bootstrap-host` makes their common root. What each one writes goes to a layer of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::environment::{repository, skip};
use crate::network::{Namespace, Network};
use crate::process::{Signal, is_running, signal};
use crate::run::{Run, Running};
use crate::wait::eventually;

/// How systemd-nspawn says that the host wants to be started again.
const REBOOTED: i32 = 133;

/// The mount goes with the container. `timeout` ends one whose test was killed.
const BOOT: &str = r#"
    name=$1 base=$2 dir=$3; shift 3
    for group in "$@"; do echo $$ >"$group/cgroup.procs"; done
    mount -t overlay overlay -o "lowerdir=$base,upperdir=$dir/upper,workdir=$dir/work" "$dir/root"
    mount -t tmpfs tmpfs /run
    exec timeout --kill-after=30 1200 systemd-nspawn --boot --register=no --keep-unit --console=passive \
        --directory="$dir/root" --machine="$name" --resolv-conf=off --timezone=off --link-journal=no \
        --capability=CAP_NET_ADMIN --system-call-filter='add_key keyctl bpf'
"#;

/// Does what the package's scripts would. Only the settings of the host's own network become writable,
/// and an overlay cannot hold another.
const START_DOCKER: &str = r#"
    mount --bind /proc/sys/net /proc/sys/net
    mount -o remount,bind,rw /proc/sys/net
    mkdir -p /var/lib/docker
    mount -t tmpfs tmpfs /var/lib/docker
    for name in iptables ip6tables; do ln -s "$name-nft" "/usr/sbin/$name"; done
    groupadd --system docker
    systemctl start docker
"#;

pub struct Hosts {
    hosts: Vec<Host>,
    network: Network,
}

pub struct Host {
    pub name: String,
    root: Root,
    container: Option<Running>,
    /// As this machine knows it.
    init: u64,
    /// Each systemd takes the control group that it is started in for its own.
    cgroups: Vec<PathBuf>,
    dir: TempDir,
}

/// What a host has when it first boots.
#[derive(Clone, Copy)]
pub enum Root {
    /// All that the package depends on.
    Prepared,
    /// None of that, but sshd and sudo.
    Blank,
    /// As `Prepared`, over the files of Docker Engine. [`Host::start_docker`] starts that.
    WithDocker,
}

impl Root {
    /// `make test-debian` names another release than this machine's.
    pub fn path(self) -> PathBuf {
        let name = match self {
            Self::Prepared | Self::WithDocker => "host",
            Self::Blank => "blank-host",
        };
        let release = std::env::var("TIDEWALL_DEBIAN").map(|it| format!("-{it}"));
        repository().join("target").join(name.to_owned() + &release.unwrap_or_default())
    }

    /// As the overlay takes them.
    fn layers(self) -> String {
        let own = self.path().display().to_string();
        match self {
            Self::Prepared | Self::Blank => own,
            Self::WithDocker => format!("{own}:{}", repository().join("target/docker").display()),
        }
    }
}

impl Hosts {
    /// They are named `host-1`, `host-2` and so on. `None`, with a word that the test is skipped, if
    /// they cannot be had here.
    pub fn boot(count: usize) -> Option<Self> {
        Self::boot_on(Network::new(count)?, Root::Prepared)
    }

    /// One on each of the network's hosts.
    pub fn boot_on(network: Network, root: Root) -> Option<Self> {
        if !root.path().join("bootstrapped").exists() {
            skip(format_args!("{}, which `make hosts` makes", root.path().display()));
            return None;
        }
        let mut hosts: Vec<_> = (1..=network.host_count()).map(|it| Host::new(it, root)).collect();
        for (index, host) in hosts.iter_mut().enumerate() {
            host.power_on(network.host(index));
        }
        for host in &mut hosts {
            host.await_boot();
        }
        Some(Self { hosts, network })
    }

    pub fn all(&self) -> &[Host] {
        &self.hosts
    }

    pub fn network(&self, index: usize) -> &Namespace {
        self.network.host(index)
    }

    pub fn wiring(&self) -> &Network {
        &self.network
    }

    /// Returns once a host that has been told to reboot is down.
    pub fn await_shutdown(&mut self, index: usize) {
        self.hosts[index].container.take().expect("the host is up").wait().exits(REBOOTED);
    }

    pub fn start(&mut self, index: usize) {
        self.hosts[index].power_on(self.network.host(index));
        self.hosts[index].await_boot();
    }
}

impl std::ops::Index<usize> for Hosts {
    type Output = Host;

    fn index(&self, index: usize) -> &Host {
        &self.hosts[index]
    }
}

/// This process's groups, in those hierarchies by which systemd tracks processes.
fn own_cgroups() -> Vec<PathBuf> {
    let own = fs::read_to_string("/proc/self/cgroup").unwrap();
    let path = |kind: &str| own.lines().find_map(|line| Some(line.split_once(kind)?.1));
    let places = [("", "0::/"), ("unified", "0::/"), ("systemd", ":name=systemd:/")];
    let groups = places.into_iter().filter_map(|(mount, kind)| {
        Some(Path::new("/sys/fs/cgroup").join(mount).join(path(kind)?))
    });
    groups.filter(|group| group.join("cgroup.procs").exists()).collect()
}

fn remove_cgroup(group: &Path) {
    let entries = fs::read_dir(group).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.path().is_dir()) {
        remove_cgroup(&entry.path());
    }
    let _ = fs::remove_dir(group);
}

fn first_child(pid: u64) -> Option<u64> {
    let all = fs::read_dir("/proc").ok()?.flatten();
    all.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(|other| {
        let status = fs::read_to_string(format!("/proc/{other}/status")).unwrap_or_default();
        status.contains(&format!("\nPPid:\t{pid}\n"))
    })
}

impl Host {
    fn new(number: usize, root: Root) -> Self {
        let dir = tempfile::Builder::new().prefix("tidewall-host-").tempdir().unwrap();
        for part in ["upper", "work", "root"] {
            fs::create_dir(dir.path().join(part)).unwrap();
        }
        let cgroups =
            own_cgroups().into_iter().map(|own| own.join(dir.path().file_name().unwrap()));
        Self {
            name: format!("host-{number}"),
            root,
            container: None,
            init: 0,
            cgroups: cgroups.collect(),
            dir,
        }
    }

    fn power_on(&mut self, network: &Namespace) {
        for group in &self.cgroups {
            remove_cgroup(group);
            fs::create_dir(group).unwrap();
        }
        let mut boot = Command::new("unshare");
        boot.args(["--mount", "sh", "-ec", BOOT, "boot", &self.name])
            .arg(self.root.layers())
            .arg(self.dir.path());
        boot.args(&self.cgroups).env("SYSTEMD_NSPAWN_UNIFIED_HIERARCHY", "1").stdin(Stdio::null());
        self.container = Some(network.within(|| Running::start(boot)));
    }

    fn await_boot(&mut self) {
        let container = self.container.as_mut().unwrap();
        self.init = eventually("the host's systemd starts", || {
            assert!(!container.has_ended(), "{:?}", container.so_far());
            let init = first_child(container.pid()).and_then(first_child).ok_or("no process")?;
            let name = fs::read_to_string(format!("/proc/{init}/comm")).unwrap_or_default();
            if name == "systemd\n" { Ok(init) } else { Err("not systemd yet") }
        });
        eventually("the host has booted", || {
            let state = self.try_sh("systemctl is-system-running --wait");
            if ["running\n", "degraded\n"].contains(&&*state.stdout) { Ok(()) } else { Err(state) }
        });
    }

    /// Runs a script as root, in /root, with nothing of this machine's environment.
    pub fn try_sh(&self, script: &str) -> Run {
        self.start(script).wait()
    }

    pub fn start(&self, script: &str) -> Running {
        assert!(self.container.is_some(), "{} is down", self.name);
        let mut command = Command::new("nsenter");
        command.args(["--all", "--target", &self.init.to_string(), "bash", "-ec"]);
        command.arg(format!("cd /root\n{script}")).stdin(Stdio::null()).env_clear();
        command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("HOME", "/root");
        Running::start(command)
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> Run {
        self.try_sh(script).ok()
    }

    /// With these settings in its `daemon.json`.
    pub fn start_docker(&self, settings: &serde_json::Value) {
        fs::create_dir_all(self.path("/etc/docker")).unwrap();
        fs::write(self.path("/etc/docker/daemon.json"), settings.to_string()).unwrap();
        self.sh(START_DOCKER);
    }

    /// Where this machine finds one of the host's files.
    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.init).into()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let is_up = self.container.as_mut().is_some_and(|container| !container.has_ended());
        if is_up && self.init != 0 && is_running(self.init) {
            if std::thread::panicking() {
                let journal = self.try_sh("journalctl --no-hostname --lines=60").stdout;
                eprintln!("The journal of {}:\n{journal}", self.name);
            }
            signal(self.init, Signal::SIGKILL);
        }
        drop(self.container.take());
        for group in &self.cgroups {
            remove_cgroup(group);
        }
    }
}
