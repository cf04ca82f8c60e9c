//! Runs a `dev` fleet's daemons as systemd would: each is started again when it dies.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant, SystemTime};

use agent::keeper::{ProcessHandle, log};
use anyhow::Context;
use files::disk::{self, Survives};
use futures_util::future::join_all;
use serde_json::json;
use shared::base::backoff::Backoff;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;

use super::layout::{COORDINATOR, Layout};
use crate::failure::Failure;
use crate::output::Output;

const SETTINGS_FILE: &str = "settings.toml";
const PID_FILE: &str = "pid";
const LONGEST_RESTART_PAUSE: Duration = Duration::from_secs(2);
const RESTARTS: Backoff = Backoff::new(Duration::from_millis(100), LONGEST_RESTART_PAUSE);

#[derive(Clone, Copy)]
enum Policy {
    /// While the fleet starts, a death is an error to show.
    Report,
    Restart(Output),
    Stop,
}

struct DaemonTask {
    policy: watch::Sender<Policy>,
    handle: JoinHandle<()>,
}

pub struct Daemons {
    dir: PathBuf,
    names: BTreeSet<String>,
    tasks: BTreeMap<String, DaemonTask>,
    policy: Policy,
    deaths: (mpsc::UnboundedSender<Failure>, mpsc::UnboundedReceiver<Failure>),
}

impl Daemons {
    /// Ends the daemons that a `dev` which was killed left in the folder. Their workloads stay.
    pub async fn take_over(dir: &Path, layout: &Layout) -> Self {
        let coordinators = layout.coordinator_names().into_iter().chain([COORDINATOR.into()]);
        let names: BTreeSet<_> =
            layout.nodes.iter().map(|node| node.name.clone()).chain(coordinators).collect();
        for daemon in names.iter().filter_map(|name| ProcessHandle::holding(&dir.join(name))) {
            daemon.kill();
            daemon.ended().await;
        }
        let (policy, deaths) = (Policy::Report, mpsc::unbounded_channel());
        Self { dir: dir.to_owned(), names, tasks: BTreeMap::new(), policy, deaths }
    }

    pub fn start(
        &mut self,
        command: &'static str,
        name: &str,
        settings: &toml::Table,
    ) -> anyhow::Result<()> {
        let dir = self.dir.join(name);
        disk::create_private_dir(&dir)?;
        disk::replace(&dir.join(SETTINGS_FILE), settings.to_string().as_bytes(), Survives::Crash)?;
        let daemon = ChildDaemon { command, name: name.to_owned(), dir };
        let policy = watch::Sender::new(self.policy);
        let handle = tokio::spawn(daemon.supervise(policy.subscribe(), self.deaths.0.clone()));
        self.names.insert(name.to_owned());
        self.tasks.insert(name.to_owned(), DaemonTask { policy, handle });
        Ok(())
    }

    pub async fn unless_one_dies<T>(
        &mut self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        tokio::select! {
            done = work => done,
            Some(death) = self.deaths.1.recv() => Err(death),
        }
    }

    pub fn restart_from_now_on(&mut self, output: Output) {
        self.set_policy(Policy::Restart(output));
    }

    fn set_policy(&mut self, policy: Policy) {
        self.policy = policy;
        for task in self.tasks.values() {
            task.policy.send_replace(policy);
        }
    }

    /// Ends a node with all that it runs, and deletes its folder, as a cloud would its disk.
    pub async fn terminate(&mut self, name: &str) -> anyhow::Result<()> {
        if let Some(DaemonTask { policy, handle }) = self.tasks.remove(name) {
            policy.send_replace(Policy::Stop);
            handle.await?;
        }
        agent::stop_workloads(&self.dir.join(name)).await;
        self.names.remove(name);
        disk::remove_tree(&self.dir.join(name))
    }

    /// The daemons go first, or they would start the workloads again.
    pub async fn stop_everything(mut self) {
        self.set_policy(Policy::Stop);
        join_all(std::mem::take(&mut self.tasks).into_values().map(|task| task.handle)).await;
        join_all(
            self.names.iter().map(async |name| agent::stop_workloads(&self.dir.join(name)).await),
        )
        .await;
    }
}

struct ChildDaemon {
    command: &'static str,
    name: String,
    dir: PathBuf,
}

impl ChildDaemon {
    async fn supervise(
        self,
        mut policy: watch::Receiver<Policy>,
        deaths: mpsc::UnboundedSender<Failure>,
    ) {
        let mut failure_count = 0;
        loop {
            let (began, since) = (Instant::now(), SystemTime::now().into());
            let last_reboot = agent::last_reboot(&self.dir);
            let status = self.run(&mut policy).await;
            let was_killed = status.as_ref().is_ok_and(|status| status.signal().is_some());
            let ending = status.map_or_else(|error| format!("{error:#}"), |it| it.to_string());
            let _ = std::fs::remove_file(self.dir.join(PID_FILE));
            let policy_now = *policy.borrow();
            match policy_now {
                Policy::Stop => return,
                _ if agent::was_removed(&self.dir) => return,
                Policy::Restart(output) if agent::last_reboot(&self.dir) != last_reboot => {
                    output.say(format_args!("{} is rebooting", self.name));
                    output.document(&json!({ "event": "reboot", "name": self.name }));
                    continue;
                }
                // An order that was stored before `dev` stopped is obeyed as the fleet resumes.
                Policy::Report if agent::last_reboot(&self.dir) != last_reboot => continue,
                Policy::Report => {
                    let failure = Failure::new(
                        "failed",
                        format_args!("{} did not start: {ending}", self.name),
                    );
                    let _ = deaths
                        .send(failure.with_details(log::last_output(&self.dir, since).join("\n")));
                }
                Policy::Restart(output) => {
                    output.say(format_args!("{} ended ({ending}); starting it again", self.name));
                    output.document(
                        &json!({ "event": "restart", "name": self.name, "reason": ending }),
                    );
                }
            }
            // One that was killed comes straight back; one that fails by itself slows down.
            let failing = !was_killed && began.elapsed() < LONGEST_RESTART_PAUSE;
            failure_count = if failing { failure_count + 1 } else { 0 };
            let pause = RESTARTS.pause_after(failure_count);
            if tokio::time::timeout(pause, stop_ordered(&mut policy)).await.is_ok() {
                return;
            }
        }
    }

    async fn run(&self, policy: &mut watch::Receiver<Policy>) -> anyhow::Result<ExitStatus> {
        // In a group of its own, so that Ctrl-C reaches only `dev`, which stops things in order.
        let mut child = Command::new("/proc/self/exe")
            .arg0("tidewall")
            .args([self.command, "--settings"])
            .arg(self.dir.join(SETTINGS_FILE))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
            .context("cannot run it")?;
        let pid = child.id().context("it ended at once")?;
        disk::replace(&self.dir.join(PID_FILE), format!("{pid}\n").as_bytes(), Survives::Crash)?;
        tokio::select! {
            () = self.copy_output(&mut child) => {}
            // A daemon has nothing to flush, and this ends one that is paused too.
            () = stop_ordered(policy) => child.start_kill()?,
        }
        Ok(child.wait().await?)
    }

    async fn copy_output(&self, child: &mut Child) {
        let (Some(mut stderr), mut log) = (child.stderr.take(), log::LogWriter::new(&self.dir))
        else {
            return;
        };
        let mut buffer = vec![0; 8192];
        while let Ok(count @ 1..) = stderr.read(&mut buffer).await {
            log.write(&buffer[..count]);
        }
        log.end_line();
    }
}

async fn stop_ordered(policy: &mut watch::Receiver<Policy>) {
    let _ = policy.wait_for(|policy| matches!(policy, Policy::Stop)).await;
}
