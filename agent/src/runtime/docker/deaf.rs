//! Stopping a container whose first process cannot hear its stop signal.
//!
//! The kernel drops a signal for process 1 of a name space that has no use for it. Anywhere else that
//! signal would end the program, so that is what is done here, and as under a keeper its children then
//! get the signal and their time.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use reqwest::Method;
use tokio::time::{Instant, sleep};

use super::Docker;
use super::container::{Handle, RunningContainer};
use crate::keeper;

const POLL_PAUSE: Duration = Duration::from_millis(20);
/// For a process that is in a system call which no signal interrupts.
const SUSPEND_PATIENCE: Duration = Duration::from_secs(1);

/// Returns once the first process is suspended with no child left, or at the deadline, so that
/// it only remains to kill it. `None` if it may hear the signal, and then it runs on as before.
pub async fn wind_down(
    docker: &Docker,
    handle: &Handle,
    running: &RunningContainer,
    deadline: Instant,
) -> Option<()> {
    let container = docker.inspect("containers", &handle.name).await.ok()??;
    let signal = signal_named(container["Config"]["StopSignal"].as_str().unwrap_or_default())?;
    let first = running.pid;
    let may_signal = |pid: &i32| kill(Pid::from_raw(*pid), None) != Err(Errno::EPERM);
    if !running.is_alive()
        || !is_deaf(first, signal)
        || !keeper::descendants(first).iter().all(may_signal)
    {
        return None;
    }
    let send = async |signal: Signal| {
        let path = format!("/containers/{}/kill?signal={signal}", handle.name);
        docker.send(docker.request(Method::POST, &path)).await.is_ok()
    };
    // While it waits in `sigwait`, /proc shows the signal as unblocked. Suspending it ends that call.
    // It also keeps a script from going on to its next command.
    if !(send(Signal::SIGSTOP).await && comes_to_rest(first).await && is_deaf(first, signal)) {
        send(Signal::SIGCONT).await;
        return None;
    }
    // Only a program knows how to wind its children down. Those that it leaves come to the first process.
    let mut told = BTreeSet::new();
    while Instant::now() < deadline && running.is_alive() {
        let children = keeper::children(first);
        if children.is_empty() {
            break;
        }
        for child in children.into_iter().filter(|child| told.insert(*child)) {
            let _ = kill(Pid::from_raw(child), signal);
        }
        sleep(POLL_PAUSE).await;
    }
    Some(())
}

async fn comes_to_rest(pid: u32) -> bool {
    let deadline = Instant::now() + SUSPEND_PATIENCE;
    while !keeper::is_still(pid as i32) {
        if Instant::now() >= deadline {
            return false;
        }
        sleep(Duration::from_millis(1)).await;
    }
    true
}

/// As an image or a service names it. `None` for one that is left to Docker, such as a real-time signal.
fn signal_named(name: &str) -> Option<Signal> {
    let name = if name.is_empty() { "TERM".into() } else { name.to_uppercase() };
    let signal = match name.parse::<i32>() {
        Ok(number) => Signal::try_from(number),
        Err(_) => format!("SIG{}", name.trim_start_matches("SIG")).parse(),
    };
    signal.ok().filter(|signal| *signal != Signal::SIGKILL)
}

fn is_deaf(pid: u32, signal: Signal) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let status = |thread: fs::DirEntry| fs::read(thread.path().join("status")).unwrap_or_default();
    let all: Vec<_> = threads.map(status).collect();
    !all.is_empty() && all.iter().all(|it| drops(&String::from_utf8_lossy(it), signal))
}

/// From a thread's status. One that ignores the signal has chosen to finish its work.
fn drops(status: &str, signal: Signal) -> bool {
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
    let lacks = |name| {
        u128::from_str_radix(field(name).trim(), 16)
            .is_ok_and(|mask| (mask >> (signal as i32 - 1)) & 1 == 0)
    };
    field("NSpid:").split_whitespace().last() == Some("1")
        && ["SigCgt:", "SigBlk:", "SigIgn:"].into_iter().all(lacks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_first_process_that_has_no_use_for_the_signal_drops_it() {
        let status = "NSpid:\t812\t1\nSigBlk:\t0000\nSigIgn:\t0000\nSigCgt:\t0002\n";
        assert!(drops(status, Signal::SIGTERM));
        assert!(!drops(status, Signal::SIGINT));
        for (old, new) in [
            ("\t1\n", "\t11\n"),
            ("Blk:\t0", "Blk:\t4"),
            ("Ign:\t0", "Ign:\t4"),
            ("SigCgt", "Other"),
        ] {
            assert!(!drops(&status.replace(old, new), Signal::SIGTERM), "{new}");
        }
    }

    #[test]
    fn a_signal_is_named_in_any_of_dockers_ways() {
        let quit = Some(Signal::SIGQUIT);
        assert_eq!(
            ["", "SIGQUIT", "quit", "3", "SIGRTMIN+3", "9"].map(signal_named),
            [Some(Signal::SIGTERM), quit, quit, quit, None, None]
        );
    }
}
