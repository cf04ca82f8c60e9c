//! The container shim, which stands for a container under its keeper. It starts the container, passes
//! on its output and a SIGTERM, and ends when it does.

use std::cell::Cell;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use files::disk::{self, Survives};
use reqwest::{Method, Upgraded};
use serde_json::Value;
use shared::wire::replica::Cause;
use tokio::io::AsyncReadExt;
use tokio::time::Instant;

use super::container::{CAUSE_FILE, Handle, RUNNING_FILE, RunningContainer};
use super::{Docker, deaf};

/// The hidden command of the `tidewall` binary that runs one.
/// Stored launches name it, so its spelling must stay.
pub const COMMAND: &str = "attendant";
/// How much longer than the container's own grace time its keeper waits for it.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub fn main(dir: &Path) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let cause = runtime.block_on(run(dir));
    let cause = cause.unwrap_or_else(|error| Cause::CannotStart { message: format!("{error:#}") });
    disk::save(&dir.join(CAUSE_FILE), &cause, Survives::Crash)
}

async fn run(dir: &Path) -> anyhow::Result<Cause> {
    let terminated = transport::http::server::termination()?;
    let handle = Handle::in_folder(dir).context("there is no container to start")?;
    let (docker, name) = (Docker::new(&handle.socket)?, &handle.name);
    let output = attach(&docker, name).await?;
    docker.send(docker.request(Method::POST, &format!("/containers/{name}/start"))).await?;
    let container = docker.inspect("containers", name).await?;
    let network = match &handle.holder {
        Some(holder) => docker.inspect("containers", holder).await?,
        None => container.clone(),
    };
    let running =
        container.zip(network).and_then(|(container, network)| running(&container, &network));
    if let Some(running) = &running {
        disk::save(&dir.join(RUNNING_FILE), running, Survives::Crash)?;
    }
    let is_wound_down = Cell::new(false);
    let stop = async {
        terminated.await;
        let deadline = Instant::now() + handle.stop_grace.duration();
        if let Some(running) = &running
            && deaf::wind_down(&docker, &handle, running, deadline).await.is_some()
        {
            is_wound_down.set(Instant::now() < deadline);
            let kill = || docker.request(Method::POST, &format!("/containers/{name}/kill"));
            while docker.find(kill()).await.is_err() {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
            return std::future::pending().await;
        }
        // Docker sends the image's own stop signal, and SIGKILL after that many seconds.
        let grace = handle.stop_grace.as_millis().div_ceil(1000);
        let stop = || docker.lengthy(Method::POST, &format!("/containers/{name}/stop?t={grace}"));
        while docker.find(stop()).await.is_err() {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        std::future::pending().await
    };
    let state = tokio::select! {
        state = until_ended(&docker, &handle, output, running.as_ref()) => state,
        never = stop => never,
    };
    // The agent does it too, but may not be running.
    let _ = handle.remove(&docker).await;
    Ok(match (state["ExitCode"].as_i64(), handle.memory_limit) {
        (Some(1..), Some(limit)) if state["OOMKilled"] == true => Cause::OutOfMemory { limit },
        // Status 137 would say that it had outlasted its grace time.
        (Some(_), _) if is_wound_down.get() => Cause::Killed { signal: "its stop signal".into() },
        (Some(code), _) => Cause::Exited { code: code as i32 },
        (None, _) => Cause::ContainerLost,
    })
}

async fn attach(docker: &Docker, name: &str) -> anyhow::Result<Upgraded> {
    let path = format!("/containers/{name}/attach?stream=1&stdout=1&stderr=1");
    docker.hijack(docker.lengthy(Method::POST, &path)).await
}

/// `network` is the container that has its network name space.
fn running(container: &Value, network: &Value) -> Option<RunningContainer> {
    let address = match container["HostConfig"]["NetworkMode"].as_str() {
        Some("host") => None,
        _ => Some(
            network["NetworkSettings"]["Networks"]["bridge"]["IPAddress"].as_str()?.parse().ok()?,
        ),
    };
    Some(RunningContainer {
        id: container["Id"].as_str()?.into(),
        pid: container["State"]["Pid"].as_u64().filter(|pid| *pid > 0)? as u32,
        address,
    })
}

async fn next_output(handle: &Handle, output: &mut Upgraded) -> Option<Vec<u8>> {
    if !handle.has_terminal {
        return Docker::read_frame(output).await.map(|(_, bytes)| bytes);
    }
    let mut bytes = Vec::with_capacity(16 << 10);
    output.read_buf(&mut bytes).await.ok().filter(|count| *count > 0)?;
    Some(bytes)
}

/// Returns the container's last state. It may outlive a restart of Docker, and is then attached again.
async fn until_ended(
    docker: &Docker,
    handle: &Handle,
    first: Upgraded,
    running: Option<&RunningContainer>,
) -> Value {
    let name = &handle.name;
    let pass_on = async |mut output: Upgraded| {
        while let Some(bytes) = next_output(handle, &mut output).await {
            let mut stdout = std::io::stdout();
            let _ = stdout.write_all(&bytes).and_then(|()| stdout.flush());
        }
    };
    pass_on(first).await;
    loop {
        match docker.inspect("containers", name).await {
            Ok(Some(container)) if container["State"]["Running"] == true => {
                // An attachment to a container that has just ended would wait for its next start.
                let wait = docker.lengthy(Method::POST, &format!("/containers/{name}/wait"));
                let ended = async { anyhow::Ok(docker.send(wait).await?.bytes().await?) };
                let output = async {
                    if let Ok(output) = attach(docker, name).await {
                        pass_on(output).await;
                    }
                    std::future::pending().await
                };
                tokio::select! {
                    ended = ended => if ended.is_ok() { continue },
                    () = output => {}
                }
            }
            Ok(Some(mut container)) => return container["State"].take(),
            Err(_) if running.is_some_and(RunningContainer::is_alive) => {}
            Ok(None) | Err(_) => return Value::Null,
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}
