//! The keeper process itself: one thread, no runtime.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use files::disk::{self, Lock, Survives};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use shared::base::text::quoted;
use shared::wire::replica::Cause;
use signal_hook::consts::{SIGCHLD, SIGINT, SIGTERM, SIGUSR2};

use super::tree::{self, MARKER, ProcessIdentity};
use super::unit::{self, Unit};
use super::{ENDING_FILE, Ending, Launch, STARTED_FILE, Started, freeze, log};

/// An unfinished line is logged after this long, so that a hanging program's last words show.
const PARTIAL_LINE_WAIT: Duration = Duration::from_secs(1);
/// SIGKILL is repeated, because a process may fork while the tree is being read.
const KILL_INTERVAL: Duration = Duration::from_millis(20);
/// For a program that is still open for writing.
const BUSY_RETRIES: u32 = 50;

pub fn main(dir: &Path) -> anyhow::Result<()> {
    let _ = nix::unistd::setsid();
    nix::sys::prctl::set_name(c"tidewall-keeper")?;
    nix::sys::prctl::set_child_subreaper(true)?;
    let signals = Signals::catch()?;
    // Another keeper was quicker; the agent will find that one.
    let Some(_lock) = Lock::try_take(dir)? else { return Ok(()) };
    for stale in [STARTED_FILE, ENDING_FILE] {
        let _ = fs::remove_file(dir.join(stale));
    }
    let mut launch = Launch::in_folder(dir)?;
    let keeper = ProcessIdentity::own();
    // On a full disk the program still runs, and only cannot be copied.
    let freezes = (!launch.volumes.is_empty()).then(|| freeze::listen(dir).ok()).flatten();
    let placed = launch.unit.map_or(Ok(()), |_| launch.confinement.move_into_own_group());
    let spawned = placed.and_then(|()| launch.confinement.around(|| spawn(&launch, &keeper)));
    let ending =
        match spawned.unwrap_or_else(|error| Err(format!("its limits cannot be set: {error:#}"))) {
            Err(message) => Ending::Failed(Cause::CannotStart { message }),
            Ok((program, output)) => {
                let started = Started { keeper, program: program.as_raw() as u32 };
                if disk::save(&dir.join(STARTED_FILE), &started, Survives::Crash).is_err() {
                    signals.stop.store(true, Ordering::Relaxed);
                }
                // The agent takes the end of this pipe as the word that the program has started.
                let _ = File::open("/dev/null").map(|null| nix::unistd::dup2_stderr(&null));
                transport::systemd::ready();
                let is_haproxy = launch.unit == Some(Unit::Haproxy);
                let log = log::LogWriter::new(dir)
                    .hiding(launch.hidden.clone())
                    .echoing(is_haproxy.then_some(unit::journal));
                Keeper {
                    program,
                    output: Some(output),
                    log,
                    signals,
                    freezes,
                    grace: launch.stop_grace.duration(),
                    stop_signal: launch
                        .stop_signal
                        .as_ref()
                        .and_then(|it| it.as_str().parse().ok())
                        .unwrap_or(Signal::SIGTERM),
                }
                .keep()
            }
        };
    let ending = match (ending, launch.confinement.exceeded_memory()) {
        (Ending::Failed(Cause::Killed { signal }), Some(limit))
            if signal == Signal::SIGKILL.as_str() =>
        {
            Ending::Failed(Cause::OutOfMemory { limit })
        }
        // This is how a shell tells that its child got SIGKILL.
        (Ending::Failed(Cause::Exited { code: 137 }), Some(limit)) => {
            Ending::Failed(Cause::OutOfMemory { limit })
        }
        (ending, _) => ending,
    };
    launch.confinement.remove();
    disk::save(&dir.join(ENDING_FILE), &ending, Survives::Crash)
}

fn spawn(launch: &Launch, keeper: &ProcessIdentity) -> Result<(Pid, PipeReader), String> {
    let (program, arguments) = launch.command.split_first().ok_or("the command is empty")?;
    let attempt = || -> io::Result<(Pid, PipeReader)> {
        let (output, input) = io::pipe()?;
        let child = launch
            .command_for(program)
            .args(arguments)
            .env(MARKER, keeper.marker())
            .stdin(Stdio::null())
            .stdout(input.try_clone()?)
            .stderr(input)
            .process_group(0)
            .spawn()?;
        Ok((Pid::from_raw(child.id() as i32), output))
    };
    let mut result = attempt();
    // A process that the agent forked while it unpacked the program holds it open for a moment.
    for _ in 0..BUSY_RETRIES {
        if !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ExecutableFileBusy) {
            break;
        }
        std::thread::sleep(Duration::from_millis(10));
        result = attempt();
    }
    result.map_err(|error| {
        let in_artifact = !program.contains('/') && launch.folder.join(program).is_file();
        let hint = match error.kind() {
            io::ErrorKind::NotFound if in_artifact => {
                format!("; to run the artifact's file, write \"./{program}\"")
            }
            io::ErrorKind::NotFound if program.contains(' ') => {
                "; give each argument a string of its own".into()
            }
            io::ErrorKind::PermissionDenied => "; is the file executable?".into(),
            _ => String::new(),
        };
        format!("cannot run {}: {error}{hint}", quoted(program))
    })
}

struct Signals {
    stop: Arc<AtomicBool>,
    /// SIGUSR2 is passed on, which is how `systemctl reload` reaches HAProxy.
    reload: Arc<AtomicBool>,
    /// Readable after any signal.
    wake: UnixStream,
}

impl Signals {
    fn catch() -> io::Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let (wake, waker) = UnixStream::pair()?;
        wake.set_nonblocking(true)?;
        for signal in [SIGTERM, SIGINT] {
            signal_hook::flag::register(signal, stop.clone())?;
        }
        let reload = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(SIGUSR2, reload.clone())?;
        for signal in [SIGTERM, SIGINT, SIGCHLD, SIGUSR2] {
            signal_hook::low_level::pipe::register(signal, waker.try_clone()?)?;
        }
        Ok(Self { stop, reload, wake })
    }
}

struct Keeper {
    program: Pid,
    output: Option<PipeReader>,
    log: log::LogWriter,
    signals: Signals,
    freezes: Option<UnixListener>,
    grace: Duration,
    stop_signal: Signal,
}

impl Keeper {
    /// Returns once no process of the tree is left. As a subreaper it is the parent of them all.
    fn keep(mut self) -> Ending {
        let (mut cause, mut kill_at, mut asked, mut has_killed) = (None, None, false, false);
        loop {
            let had_exited = cause.is_some();
            if !self.reap(&mut cause) {
                break;
            }
            if self.signals.reload.swap(false, Ordering::Relaxed) && cause.is_none() {
                let _ = kill(self.program, Signal::SIGUSR2);
            }
            if cause.is_some() && !had_exited {
                tree::signal_descendants(self.stop_signal);
                kill_at.get_or_insert(Instant::now() + self.grace);
            } else if kill_at.is_none() && self.signals.stop.load(Ordering::Relaxed) {
                asked = true;
                // Only the program knows how to wind its children down.
                let _ = kill(self.program, self.stop_signal);
                kill_at = Some(Instant::now() + self.grace);
            }
            if kill_at.is_some_and(|at| at <= Instant::now()) {
                has_killed |= tree::signal_descendants(Signal::SIGKILL);
                kill_at = Some(Instant::now() + KILL_INTERVAL);
            }
            self.wait(kill_at.map(|at| at.saturating_duration_since(Instant::now())));
        }
        while self.wait(Some(Duration::ZERO)) {}
        self.log.end_line();
        match cause.filter(|_| !asked) {
            Some(cause) => Ending::Failed(cause),
            None if has_killed => Ending::Killed,
            None => Ending::Stopped,
        }
    }

    /// Returns whether any child is left.
    fn reap(&self, cause: &mut Option<Cause>) -> bool {
        loop {
            match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(pid, code)) if pid == self.program => {
                    *cause = Some(Cause::Exited { code })
                }
                Ok(WaitStatus::Signaled(pid, signal, _)) if pid == self.program => {
                    *cause = Some(Cause::Killed { signal: signal.to_string() });
                }
                Ok(WaitStatus::StillAlive) => return true,
                Err(Errno::ECHILD) => {
                    // nix cannot name a real-time signal, and fails after it has reaped the child.
                    cause.get_or_insert(Cause::Unknown);
                    return false;
                }
                Ok(_) | Err(_) => {}
            }
        }
    }

    /// Sleeps until there is output, a signal or a freeze. Returns whether it logged any output.
    fn wait(&mut self, limit: Option<Duration>) -> bool {
        let limit =
            limit.into_iter().chain(self.log.has_partial_line().then_some(PARTIAL_LINE_WAIT)).min();
        let millis = limit.map(|limit| limit.as_micros().div_ceil(1000));
        let timeout = millis
            .map_or(PollTimeout::NONE, |millis| millis.try_into().unwrap_or(PollTimeout::MAX));
        let sources = [
            Some(self.signals.wake.as_fd()),
            self.output.as_ref().map(AsFd::as_fd),
            self.freezes.as_ref().map(AsFd::as_fd),
        ];
        let mut sources: Vec<_> =
            sources.into_iter().flatten().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let events = poll(&mut sources, timeout);
        let readable = sources.get(1).and_then(PollFd::any).unwrap_or(false);
        if let Some(listener) =
            self.freezes.as_ref().filter(|_| sources.last().and_then(PollFd::any) == Some(true))
        {
            // The agent tells of a failure.
            let _ = freeze::serve(listener);
        }
        if events == Ok(0) {
            self.log.end_line();
        }
        let mut buffer = [0; 16 << 10];
        let _ = (&self.signals.wake).read(&mut buffer);
        match self.output.as_mut().filter(|_| readable).map(|output| output.read(&mut buffer)) {
            Some(Ok(0)) => self.output = None,
            Some(Ok(count)) => {
                self.log.write(&buffer[..count]);
                return true;
            }
            Some(Err(_)) | None => {}
        }
        false
    }
}
