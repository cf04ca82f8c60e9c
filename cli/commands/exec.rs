//! `tidewall exec`.

use std::io::{IsTerminal, Read, Write};

use clap::Args;
use reqwest::Response;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use serde_json::json;
use shared::base::ids::RequestId;
use shared::wire::ProblemCode;
use shared::wire::exec::{ExecRequest, Frame, MAX_FRAME_SIZE, Terminal, Window};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use transport::client::{UNTIMED, next_chunk};
use transport::routes::coordinator::{BeginExec, SendExecInput};

use crate::connection::Connection;
use crate::failure::Failure;
use crate::flags::{ServiceOrSlot, service_or_slot};
use crate::output::Output;

const CHUNK_BYTES: usize = 64 << 10;
/// As many as fit in one request, with their heads.
const QUEUED_CHUNKS: usize = MAX_FRAME_SIZE.0 as usize / CHUNK_BYTES - 1;
/// What a shell reports of a program that SIGPIPE or SIGTERM has ended.
const BROKEN_PIPE: u8 = 128 + 13;
const TERMINATED: u8 = 128 + 15;

#[derive(Args)]
pub struct ExecFlags {
    /// Without a slot, the first that serves
    #[arg(value_name = "SERVICE[/SLOT]", value_parser = service_or_slot)]
    subject: ServiceOrSlot,
    /// There is no shell, unless you name one
    #[arg(last = true, required = true)]
    command: Vec<String>,
    /// Give it pipes, even if this is a terminal
    #[arg(long, short = 'T')]
    no_tty: bool,
}

/// While this lives, every key goes to the command, also Ctrl-C.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> anyhow::Result<Self> {
        let usual = tcgetattr(std::io::stdin())?;
        let mut raw = usual.clone();
        raw.make_raw();
        tcsetattr(std::io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(usual))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(std::io::stdin(), OptionalActions::Now, &self.0);
    }
}

fn window() -> Window {
    let size = tcgetwinsize(std::io::stdout()).ok().filter(|size| size.ws_row > 0);
    size.map_or(Window { rows: 24, columns: 80 }, |it| Window {
        rows: it.ws_row,
        columns: it.ws_col,
    })
}

pub async fn run(connection: &Connection, flags: ExecFlags, output: Output) -> Result<(), Failure> {
    let has_terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
    let is_interactive = has_terminal && !flags.no_tty && output == Output::Text;
    let (frames, queue) = mpsc::channel(QUEUED_CHUNKS);
    if is_interactive {
        report_resizes(frames.clone())?;
    }
    let kind = std::env::var("TERM").unwrap_or_else(|_| "xterm".into());
    let request = ExecRequest {
        id: RequestId::from_bits(files::random::random_bits()),
        slot: flags.subject.slot,
        command: flags.command,
        terminal: is_interactive.then(|| Terminal { kind, window: window() }),
    };
    // It is never repeated, since the command may have run.
    connection.keep_current().await;
    let begin = BeginExec::request(&flags.subject.service, &request);
    let stream = connection.client.open_stream(begin).await?;

    // Signals are caught only if there is a terminal to put right.
    let terminated = is_interactive.then(transport::http::server::termination).transpose();
    let terminated = terminated.map_err(anyhow::Error::from)?;
    let _raw = is_interactive.then(RawMode::enter).transpose()?;
    std::thread::spawn(move || read_input(&frames));
    let status = tokio::select! {
        status = show_output(stream, output) => status?,
        Err(failure) = send_input(connection, request.id, queue) => return Err(failure),
        Some(()) = futures_util::future::OptionFuture::from(terminated) => TERMINATED,
    };
    output.document(&json!({ "exit_code": status }));
    if status == 0 { Ok(()) } else { Err(Failure::passed_on(status)) }
}

fn report_resizes(frames: mpsc::Sender<Frame>) -> anyhow::Result<()> {
    let mut resizes = signal(SignalKind::window_change())?;
    tokio::spawn(async move {
        while resizes.recv().await.is_some() && frames.send(Frame::Resize(window())).await.is_ok() {
        }
    });
    Ok(())
}

fn read_input(frames: &mpsc::Sender<Frame>) {
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        let frame = match std::io::stdin().read(&mut buffer) {
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => continue,
            Ok(0) | Err(_) => break,
            Ok(count) => Frame::Input(buffer[..count].into()),
        };
        if frames.blocking_send(frame).is_err() {
            return;
        }
    }
    let _ = frames.blocking_send(Frame::EndOfInput);
}

/// One request at a time, which keeps the order, and holds back what the command has no room for.
async fn send_input(
    connection: &Connection,
    id: RequestId,
    mut queue: mpsc::Receiver<Frame>,
) -> Result<(), Failure> {
    let mut frames = Vec::new();
    while queue.recv_many(&mut frames, QUEUED_CHUNKS).await > 0 {
        let body = frames.drain(..).map(|frame| frame.encode()).collect::<Vec<_>>().concat();
        match connection.client.execute(SendExecInput::request(&id, body).timeout(UNTIMED)).await {
            Ok(()) => {}
            // It has ended, and its output says how.
            Err(problem) if problem.code == ProblemCode::NotFound => break,
            Err(problem) => return Err(cut_off(problem)),
        }
    }
    Ok(())
}

fn cut_off(why: impl std::fmt::Display) -> Failure {
    Failure::new("exec_interrupted", format_args!("the command was cut off: {why}"))
}

/// Returns the command's exit status.
async fn show_output(mut stream: Response, output: Output) -> Result<u8, Failure> {
    let (mut pending, mut stdout, mut stderr) = (Vec::new(), Vec::new(), Vec::new());
    while let Some(chunk) = next_chunk(&mut stream).await.map_err(cut_off)? {
        pending.extend_from_slice(&chunk);
        while let Some(frame) = Frame::take(&mut pending).map_err(cut_off)? {
            let (out, err) = (&mut std::io::stdout(), &mut std::io::stderr());
            let written = match (frame, output) {
                (Frame::Stdout(bytes), Output::Text) => out.write_all(&bytes).and(out.flush()),
                (Frame::Stderr(bytes), Output::Text) => err.write_all(&bytes),
                (Frame::Stdout(bytes), Output::Json) => as_document("stdout", &mut stdout, bytes),
                (Frame::Stderr(bytes), Output::Json) => as_document("stderr", &mut stderr, bytes),
                (Frame::Exited(status), _) => return Ok(status),
                (Frame::Failed(why), _) => return Err(Failure::new("exec_interrupted", why)),
                (
                    Frame::Beat
                    | Frame::Input(_)
                    | Frame::EndOfInput
                    | Frame::Resize(_)
                    | Frame::Begin(_),
                    _,
                ) => Ok(()),
            };
            if written.is_err() {
                return Ok(BROKEN_PIPE);
            }
        }
    }
    Err(cut_off("its agent has stopped, or the credential is no longer valid"))
}

/// The start of a character waits in `partial` for its end.
fn as_document(stream: &str, partial: &mut Vec<u8>, bytes: Vec<u8>) -> std::io::Result<()> {
    partial.extend(bytes);
    let tail = partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    let whole = partial.len() - if is_unfinished { tail.len() } else { 0 };
    let document = json!({ "stream": stream, "text": String::from_utf8_lossy(&partial[..whole]) });
    partial.drain(..whole);
    writeln!(std::io::stdout(), "{document}")
}
