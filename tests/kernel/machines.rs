//! Virtual machines on Debian's own kernel, on a bridge in the test's own network namespace.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kit::network::Namespace;
use kit::{Run, Running, Signal};
use tempfile::TempDir;

/// An emulated processor is about ten times slower than a real one.
const PATIENCE: Duration = Duration::from_secs(400);
/// A kernel under KVM that has printed nothing by then never will.
const KVM_PATIENCE: &str = "10";
/// QEMU ends by itself then, in case the test was killed.
const LONGEST_RUN: &str = "2h";

/// What was not synced stays in memory, as it would for the first half minute on any host.
const KERNEL_ARGUMENTS: &str = "root=/dev/vda rw console=ttyS0 panic=-1 net.ifnames=0 \
    systemd.wants=systemd-networkd.service systemd.wants=systemd-networkd-wait-online.service \
    rootflags=commit=3600 sysctl.vm.dirty_writeback_centisecs=0";

/// Polls until `probe` gives a value. On a timeout it shows the last error.
#[track_caller]
pub fn eventually<T, E: std::fmt::Debug>(what: &str, mut probe: impl FnMut() -> Result<T, E>) -> T {
    let began = Instant::now();
    loop {
        match probe() {
            Ok(value) => return value,
            Err(last) => assert!(began.elapsed() < PATIENCE, "gave up until {what}: {last:#?}"),
        }
        std::thread::sleep((began.elapsed() / 5).min(Duration::from_secs(2)));
    }
}

#[track_caller]
fn finish(mut running: Running) -> Run {
    eventually("the command ends", || running.has_ended().then_some(()).ok_or(running.so_far()));
    running.wait()
}

/// The network around the machines. Whoever is on it is a stranger to their fleet.
pub struct Outside {
    namespace: Namespace,
    root: PathBuf,
    has_kvm: bool,
    dir: TempDir,
}

impl Outside {
    pub fn new(root: PathBuf) -> Arc<Self> {
        let namespace = Namespace::with_loopback().expect("the test runs as root");
        let dir = tempfile::Builder::new().prefix("tidewall-kernel-").tempdir().unwrap();
        let mut outside = Self { namespace, root, has_kvm: false, dir };
        outside
            .try_sh(
                "ip link add switch up type bridge; ip address add 10.0.0.254/24 dev switch
                 ssh-keygen -q -t ed25519 -N '' -f key",
            )
            .ok();
        // With no disk the kernel panics, which ends QEMU. Some hosts have a /dev/kvm that runs no kernel.
        let trial = outside.try_sh(&format!(
            "timeout {KVM_PATIENCE} qemu-system-x86_64 -accel kvm -cpu host -m 256 -nodefaults -no-reboot \
             -display none -serial stdio -kernel \"$ROOT/vmlinuz\" -append 'console=ttyS0 panic=-1'"
        ));
        outside.has_kvm = trial.stdout.contains("Unable to mount root fs");
        println!("The processor is {}", if outside.has_kvm { "real, by KVM" } else { "emulated" });
        Arc::new(outside)
    }

    fn start(&self, mut command: Command) -> Running {
        command.current_dir(self.dir.path()).env("ROOT", &self.root).stdin(Stdio::null());
        self.namespace.within(|| Running::start(command))
    }

    pub fn try_sh(&self, script: &str) -> Run {
        let mut command = Command::new("bash");
        command.args(["-ec", script]);
        finish(self.start(command))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }
}

pub struct Machine {
    pub name: String,
    pub address: String,
    qemu: Option<Running>,
    outside: Arc<Outside>,
}

impl Machine {
    /// It is off, and its disk has those files in /root.
    pub fn new(outside: &Arc<Outside>, number: u8, files: &[&Path]) -> Self {
        let (name, address) = (format!("vm-{number}"), format!("10.0.0.{number}"));
        let own = outside.path(&name);
        fs::create_dir_all(own.join("root/.ssh")).unwrap();
        for file in files {
            fs::copy(file, own.join("root").join(file.file_name().unwrap())).unwrap();
        }
        let script = format!(
            r#"cp key.pub {name}/root/.ssh/authorized_keys
            mkdir -p {name}/etc/systemd/network {name}.root
            echo {name} >{name}/etc/hostname
            printf '[Match]\nName=eth0\n[Network]\nAddress={address}/24\n' >{name}/etc/systemd/network/eth0.network
            unshare --mount sh -ec 'mount -t overlay overlay -o "lowerdir={name}:$ROOT" {name}.root
                mke2fs -q -t ext4 -d {name}.root {name}.disk 4G'
            ip tuntap add {name} mode tap; ip link set {name} master switch up"#
        );
        outside.try_sh(&script).ok();
        Self { name, address, qemu: None, outside: outside.clone() }
    }

    pub fn power_on(&mut self) {
        assert!(self.qemu.is_none(), "{} is on", self.name);
        let (name, root) = (&self.name, &self.outside.root);
        let (accelerator, cpu) =
            if self.outside.has_kvm { ("kvm", "host") } else { ("tcg", "qemu64") };
        let mac = format!("02:00:00:00:00:{:0>2}", name.trim_start_matches("vm-"));
        let options = format!(
            "-accel {accelerator} -cpu {cpu} -m 2048 -nodefaults -no-reboot -display none
             -serial file:{name}.console -pidfile {name}.pid -device virtio-rng-pci
             -drive file={name}.disk,format=raw,if=virtio,cache=unsafe
             -netdev tap,id=net,ifname={name},script=no,downscript=no
             -device virtio-net-pci,netdev=net,mac={mac},romfile=
             -object filter-dump,id=capture,netdev=net,file={name}.pcap"
        );
        let mut qemu = Command::new("timeout");
        qemu.args([LONGEST_RUN, "qemu-system-x86_64"]).args(options.split_whitespace());
        qemu.arg("-kernel").arg(root.join("vmlinuz")).arg("-initrd").arg(root.join("initrd.img"));
        qemu.args(["-append", KERNEL_ARGUMENTS]);
        self.qemu = Some(self.outside.start(qemu));
    }

    pub fn await_boot(&mut self) {
        eventually("the machine has booted", || {
            let qemu = self.qemu.as_mut().expect("the machine is on");
            assert!(!qemu.has_ended(), "{:?}", qemu.so_far());
            let state = self.try_sh("systemctl is-system-running --wait");
            if ["running\n", "degraded\n"].contains(&&*state.stdout) { Ok(()) } else { Err(state) }
        });
    }

    /// Whatever the machine has not written to its disk is lost.
    pub fn cut_power(&mut self) {
        let pid = fs::read_to_string(self.outside.path(&format!("{}.pid", self.name))).unwrap();
        kit::signal(pid.trim().parse().unwrap(), Signal::SIGKILL);
        self.await_off();
    }

    pub fn reboot(&mut self) {
        // The shutdown may end the command before it returns.
        self.try_sh("systemctl reboot");
        self.await_off().ok();
        self.power_on();
        self.await_boot();
    }

    fn await_off(&mut self) -> Run {
        let run = finish(self.qemu.take().expect("the machine is on"));
        self.ssh(&["-O", "exit"]);
        run
    }

    fn ssh(&self, arguments: &[&str]) -> Run {
        // The one connection outlives its commands, since a handshake takes an emulated machine seconds.
        let options = "IdentityFile=key IdentitiesOnly=yes IdentityAgent=none BatchMode=yes LogLevel=error \
            UserKnownHostsFile=known_hosts StrictHostKeyChecking=accept-new ConnectTimeout=30 \
            ServerAliveInterval=20 ControlMaster=auto ControlPath=%h.ssh ControlPersist=60";
        let mut ssh = Command::new("ssh");
        ssh.args(["-F", "none"]).args(options.split(' ').flat_map(|option| ["-o", option]));
        ssh.arg(format!("root@{}", self.address)).args(arguments);
        finish(self.outside.start(ssh))
    }

    /// Runs a script as root, in /root.
    pub fn try_sh(&self, script: &str) -> Run {
        self.ssh(&[&format!("set -e\n{script}")])
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> Run {
        self.try_sh(script).ok()
    }

    /// Whether any packet to or from the machine has had this text, since it was switched on.
    pub fn has_carried(&self, text: &str) -> bool {
        let packets = fs::read(self.outside.path(&format!("{}.pcap", self.name))).unwrap();
        packets.windows(text.len()).any(|window| window == text.as_bytes())
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let console = self.outside.try_sh(&format!("tail -n 15 {}.console", self.name)).stdout;
            let journal = self.try_sh("timeout 60 journalctl --no-hostname --lines=80").stdout;
            eprintln!("The console of {}:\n{console}\nIts journal:\n{journal}", self.name);
        }
        self.ssh(&["-O", "exit"]);
    }
}
