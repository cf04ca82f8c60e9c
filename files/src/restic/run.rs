//! Runs restic once, and tells why it failed.

use std::fs::File;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use shared::base::text::printable;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStderr, Command};

use super::Restic;

const BRIEF_LIMIT: Duration = Duration::from_secs(120);
/// restic itself would go on trying for a quarter of an hour.
const BRIEF_RETRIES: usize = 3;
const LOCK_TRIES: u32 = 4;
const LOCK_PAUSE: Duration = Duration::from_secs(2);
const KEPT_LINES: usize = 50;
const SHOWN_CHARS: usize = 400;
/// A host's own way to the outside, and to the keys of `sftp` and `rclone`.
const INHERITED: [&str; 8] = [
    "PATH",
    "HOME",
    "TMPDIR",
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "NO_PROXY",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// Or out of reach, which restic 0.14 does not tell apart.
    Missing,
    WrongPassword,
    Locked,
    Other,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ResticError {
    pub fault: Fault,
    message: String,
    pub(super) output: Vec<u8>,
}

impl ResticError {
    fn other(message: impl ToString) -> Self {
        Self { fault: Fault::Other, message: message.to_string(), output: Vec::new() }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub words: &'a [&'a str],
    pub is_brief: bool,
    pub dir: Option<&'a Path>,
    pub input: Option<&'a [u8]>,
    pub lock: Option<&'a File>,
    pub output: fn() -> Stdio,
}

impl<'a> Call<'a> {
    pub fn lengthy(words: &'a [&'a str]) -> Self {
        Self { words, is_brief: false, dir: None, input: None, lock: None, output: Stdio::piped }
    }

    pub fn brief(words: &'a [&'a str]) -> Self {
        Self { is_brief: true, ..Self::lengthy(words) }
    }
}

/// With this signal, restic takes its lock off the repository before it ends.
struct Interrupt(Option<u32>);

impl Drop for Interrupt {
    fn drop(&mut self) {
        if let Some(pid) = self.0 {
            let _ = kill(Pid::from_raw(pid as i32), Signal::SIGINT);
        }
    }
}

/// Its last lines. `Err` if a brief call has been tried often enough.
async fn complaints(stderr: ChildStderr, is_brief: bool) -> Result<Vec<String>, Vec<String>> {
    let (mut all, mut lines, mut retries) = (BufReader::new(stderr).split(b'\n'), Vec::new(), 0);
    while let Ok(Some(line)) = all.next_segment().await {
        let json: serde_json::Value = serde_json::from_slice(&line).unwrap_or_default();
        let text = json["message"].as_str().or(json["error"]["message"].as_str());
        let text = text.map_or_else(|| String::from_utf8_lossy(&line), Into::into);
        retries += usize::from(text.contains("retrying after"));
        lines.extend(text.lines().map(str::trim).filter(|it| !it.is_empty()).map(String::from));
        lines.drain(..lines.len().saturating_sub(KEPT_LINES));
        if is_brief && retries == BRIEF_RETRIES {
            return Err(lines);
        }
    }
    Ok(lines)
}

fn explain(place: &str, lines: &[String]) -> (Fault, String) {
    let find = |words: &str| lines.iter().rev().find(|line| line.contains(words));
    let telling = find("no space left").or(find("Fatal: ")).or(find("error")).or(lines.last());
    let cause = telling.map_or("restic was killed", |it| it.trim_start_matches("Fatal: "));
    let cause = printable(&cause.chars().take(SHOWN_CHARS).collect::<String>());
    if find("wrong password").is_some() {
        (Fault::WrongPassword, format!("the password does not open {place}"))
    } else if let Some(line) = find("is already locked") {
        let holder = printable(line.split_once(" by ").map_or("", |(_, holder)| holder));
        let advice = format!("if that has ended, `restic -r {place} unlock --remove-all` frees it");
        (Fault::Locked, format!("{place} is locked by {holder}; {advice}"))
    } else if find("Is there a repository").is_some() {
        (Fault::Missing, format!("{place} cannot be opened: {cause}"))
    } else {
        (Fault::Other, format!("{place}: {cause}"))
    }
}

impl Restic {
    pub(super) async fn read<T: DeserializeOwned>(&self, call: Call<'_>) -> Result<T, ResticError> {
        serde_json::from_slice(&self.run(call).await?)
            .map_err(|why| ResticError::other(format_args!("restic's answer is unreadable: {why}")))
    }

    /// Returns its output. A lock that restic can tell to be stale is taken off.
    pub(super) async fn run(&self, call: Call<'_>) -> Result<Vec<u8>, ResticError> {
        for earlier in 0..LOCK_TRIES - 1 {
            match self.run_once(call).await {
                Err(error) if error.fault == Fault::Locked => {
                    tokio::time::sleep(LOCK_PAUSE * earlier).await;
                    self.run_once(Call::brief(&["unlock"])).await?;
                }
                result => return result,
            }
        }
        self.run_once(call).await
    }

    fn command(&self, call: Call) -> Result<Command, ResticError> {
        let mut command = Command::new("restic");
        command
            .env_clear()
            .envs(INHERITED.iter().filter_map(|it| Some((it, std::env::var_os(it)?))));
        let own = self.repository.env.iter().map(|(name, value)| (name.as_str(), value));
        for (name, value) in own.chain([("RESTIC_PASSWORD", &self.repository.password)]) {
            let not_text = || ResticError::other(format_args!("the secret for {name} is not text"));
            command.env(name, value.as_text().ok_or_else(not_text)?);
        }
        command
            // The zone in which it reads `--time`.
            .env("TZ", "UTC")
            .env("RESTIC_REPOSITORY", &self.repository.place)
            .env("RESTIC_CACHE_DIR", &self.cache);
        let lock = call.lock.map(File::try_clone).transpose().map_err(ResticError::other)?;
        let input = lock.map(Stdio::from).or(call.input.map(|_| Stdio::piped()));
        command
            .arg("--cleanup-cache")
            .args(call.words)
            .current_dir(call.dir.unwrap_or(Path::new("/")));
        command
            .stdin(input.unwrap_or(Stdio::null()))
            .stdout((call.output)())
            .stderr(Stdio::piped());
        Ok(command)
    }

    async fn run_once(&self, call: Call<'_>) -> Result<Vec<u8>, ResticError> {
        let place = &self.repository.place;
        let spawned = self.command(call)?.spawn();
        let mut child = spawned.map_err(|why| {
            ResticError::other(format_args!("restic cannot be run; is it installed? ({why})"))
        })?;
        let mut interrupt = Interrupt(child.id());
        if let Some((mut stdin, input)) = child.stdin.take().zip(call.input) {
            let _ = stdin.write_all(input).await;
        }
        let stderr = child.stderr.take().ok_or_else(|| ResticError::other("restic has no pipe"))?;
        let (stdout, mut output) = (child.stdout.take(), Vec::new());
        let read = async {
            if let Some(mut stdout) = stdout {
                let _ = stdout.read_to_end(&mut output).await;
            }
            Ok(())
        };
        let both = async { tokio::try_join!(complaints(stderr, call.is_brief), read) };
        let limit = if call.is_brief { BRIEF_LIMIT } else { Duration::MAX };
        let ended = tokio::time::timeout(limit, both).await;
        let silent = |_| ResticError::other(format_args!("{place} gave no answer in {limit:?}"));
        let lines = match ended.map_err(silent)? {
            Ok((lines, ())) => {
                let status = child.wait().await;
                interrupt.0 = None;
                if status.is_ok_and(|it| it.success()) {
                    return Ok(output);
                }
                lines
            }
            Err(lines) => lines,
        };
        let (fault, message) = explain(place, &lines);
        Err(ResticError { fault, message, output })
    }
}
