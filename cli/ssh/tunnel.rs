//! Local ports that lead through SSH to addresses which only the far host reaches.

use std::io::{BufRead, BufReader, Read};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::Child;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, bail};

use super::{Complaints, Config, Destination, cause};

const READY: &str = "tidewall-tunnel-is-ready";
const MAX_GREETING_BYTES: u64 = 1 << 20;

/// Those that are open. A command may connect twice, and should ask for a password once.
static OPEN: Mutex<Vec<Tunnel>> = Mutex::new(Vec::new());

struct Tunnel {
    host: Destination,
    targets: Vec<String>,
    near_ends: Vec<SocketAddr>,
    /// It ends when its input does, which is when this process ends, however that happens.
    ssh: Child,
}

/// Returns a local address for each target. They work for as long as this process runs.
pub fn open(host: &Destination, targets: &[String]) -> anyhow::Result<Vec<SocketAddr>> {
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(tunnel) = open.iter().find(|it| it.host == *host && it.targets == targets) {
        return Ok(tunnel.near_ends.clone());
    }
    let free_port = |_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let held: Vec<_> = targets.iter().map(free_port).collect::<Result<_, _>>()?;
    let near_ends: Vec<_> = held.iter().map(TcpListener::local_addr).collect::<Result<_, _>>()?;
    drop(held);

    let ssh = connect(host, targets, &near_ends)?;
    let (host, targets) = (host.clone(), targets.to_vec());
    open.push(Tunnel { host, targets, near_ends: near_ends.clone(), ssh });
    Ok(near_ends)
}

/// Tries to open again, at the same local addresses, those whose ssh has ended.
pub fn mend() {
    for tunnel in OPEN.lock().unwrap_or_else(PoisonError::into_inner).iter_mut() {
        if tunnel.ssh.try_wait().is_ok_and(|status| status.is_some())
            && let Ok(ssh) = connect(&tunnel.host, &tunnel.targets, &tunnel.near_ends)
        {
            tunnel.ssh = ssh;
        }
    }
}

fn connect(
    host: &Destination,
    targets: &[String],
    near_ends: &[SocketAddr],
) -> anyhow::Result<Child> {
    // A connection that the user shares among commands would keep the ports open afterwards.
    let mut options = vec!["-oControlPath=none".into(), "-oClearAllForwardings=no".into()];
    options.extend(near_ends.iter().zip(targets).map(|(near, far)| format!("-L{near}:{far}")));
    let script = format!("echo {READY}; exec cat >/dev/null");
    let mut command = Config::of(host)?.command(&options, &script);
    let complaints = Complaints::of(&mut command)?;
    let mut ssh = command.spawn().context("cannot run ssh")?;
    let greeting =
        BufReader::new(ssh.stdout.as_mut().expect("it is piped").take(MAX_GREETING_BYTES));
    if !greeting.split(b'\n').map_while(Result::ok).any(|line| line.ends_with(READY.as_bytes())) {
        let _ = ssh.kill();
        let _ = ssh.wait();
        bail!("{}", cause(&complaints.text()));
    }
    Ok(ssh)
}
