//! An exec shim's or a health check's command within a container.

use std::time::Duration;

use anyhow::Context;
use reqwest::{Method, Upgraded};
use serde_json::{Value, json};
use shared::base::text::quoted;
use shared::wire::exec::{ExecRequest, Frame, Window};
use tokio::io::{AsyncWriteExt, WriteHalf};

use super::Docker;
use super::container::Handle;
use crate::keeper::signal_session;
use crate::runtime::exec_channel::{END_OF_TEXT, Incoming, Outgoing, end_all};

const POLL_PAUSE: Duration = Duration::from_millis(5);
const START_PATIENCE: Duration = Duration::from_secs(10);

struct Exec {
    docker: Docker,
    id: String,
}

impl Exec {
    async fn create(container: &Handle, settings: Value) -> anyhow::Result<Self> {
        let docker = Docker::new(&container.socket)?;
        let create = docker.request(Method::POST, &format!("/containers/{}/exec", container.name));
        let created: Value = docker.send(create.json(&settings)).await?.json().await?;
        let id = created["Id"].as_str().context("Docker gave the command no id")?.into();
        Ok(Self { docker, id })
    }

    async fn start(&self, is_terminal: bool) -> anyhow::Result<Upgraded> {
        let start = self.docker.lengthy(Method::POST, &format!("/exec/{}/start", self.id));
        self.docker.hijack(start.json(&json!({ "Tty": is_terminal }))).await
    }

    async fn exit_status(&self) -> anyhow::Result<u8> {
        let has_ended = |state: &Value| state["Running"] == false && state["ExitCode"].is_i64();
        Ok(self.state_once(has_ended).await?["ExitCode"].as_i64().unwrap_or(1) as u8)
    }

    async fn resize(&self, Window { rows, columns }: Window) {
        let path = format!("/exec/{}/resize?h={rows}&w={columns}", self.id);
        let _ = self.docker.send(self.docker.request(Method::POST, &path)).await;
    }

    /// Returns when the agent has gone.
    async fn feed(&self, mut frames: Incoming, mut input: WriteHalf<Upgraded>, is_terminal: bool) {
        while let Some(frame) = frames.next().await {
            match frame {
                Frame::Input(bytes) => drop(input.write_all(&bytes).await),
                Frame::EndOfInput if is_terminal => drop(input.write_all(END_OF_TEXT).await),
                Frame::EndOfInput => drop(input.shutdown().await),
                Frame::Resize(window) => self.resize(window).await,
                Frame::Begin(_)
                | Frame::Stdout(_)
                | Frame::Stderr(_)
                | Frame::Exited(_)
                | Frame::Failed(_)
                | Frame::Beat => {}
            }
        }
    }

    async fn state_once(&self, is_reached: fn(&Value) -> bool) -> anyhow::Result<Value> {
        loop {
            let state = self.docker.inspect("exec", &self.id).await?;
            match state.context("the container has stopped, and the command with it")? {
                state if is_reached(&state) => return Ok(state),
                _ => tokio::time::sleep(POLL_PAUSE).await,
            }
        }
    }

    /// Docker has no call that ends a command, but tells its pid. It leads a session of its own.
    async fn end(&self) -> Option<()> {
        let has_begun = |state: &Value| state["Pid"] != 0 || state["ExitCode"].is_i64();
        let state = tokio::time::timeout(START_PATIENCE, self.state_once(has_begun)).await;
        let state = state.ok()?.ok()?;
        let (leader, container) = (state["Pid"].as_i64()?, state["ContainerID"].as_str()?);
        let is_inside = |pid: i32| super::container::has_process(container, pid as u32);
        let leader = i32::try_from(leader).ok().filter(|pid| *pid > 0)?;
        end_all(|signal| signal_session(leader, is_inside, signal)).await;
        Some(())
    }
}

/// A health check's command, without input, and with its output dropped.
pub async fn run_check(container: &Handle, command: &[String]) -> anyhow::Result<()> {
    let exec = Exec::create(container, json!({ "Cmd": command, "AttachStdout": true })).await?;
    tokio::io::copy(&mut exec.start(false).await?, &mut tokio::io::sink()).await?;
    let code = exec.exit_status().await?;
    anyhow::ensure!(code == 0, "{} ended with status {code}", quoted(&command.join(" ")));
    Ok(())
}

pub async fn run(
    container: &Handle,
    request: &ExecRequest,
    input: Incoming,
    output: &Outgoing,
    interruption: impl Future<Output = anyhow::Error>,
) -> anyhow::Result<u8> {
    let (terminal, is_terminal) = (request.terminal.as_ref(), request.terminal.is_some());
    let settings = json!({
        "Cmd": request.command,
        "AttachStdin": true,
        "AttachStdout": true,
        "AttachStderr": true,
        "Tty": is_terminal,
        "ConsoleSize": terminal.map(|it| [it.window.rows, it.window.columns]),
        "Env": terminal.map(|it| [format!("TERM={}", it.kind)]),
    });
    let exec = Exec::create(container, settings).await?;
    let (mut printed, typed) = tokio::io::split(exec.start(is_terminal).await?);
    let to_its_end = async {
        if is_terminal {
            output.pass_on(printed, Frame::Stdout).await;
        } else {
            while let Some((stream, bytes)) = Docker::read_frame(&mut printed).await {
                output
                    .send(if stream == 2 { Frame::Stderr(bytes) } else { Frame::Stdout(bytes) })
                    .await;
            }
        }
        exec.exit_status().await
    };
    let fed = async {
        // Before version 23, Docker ignores the size that it was given at first.
        if let Some(terminal) = &request.terminal {
            exec.resize(terminal.window).await;
        }
        exec.feed(input, typed, is_terminal).await;
    };
    let ending = tokio::select! {
        ending = to_its_end => ending,
        () = fed => Err(anyhow::anyhow!("its input broke off")),
        why = interruption => Err(why),
    };
    exec.end().await;
    ending
}
