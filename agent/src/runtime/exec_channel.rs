//! The two pipes between an agent and an exec shim, and ending the command behind them.

use std::time::Duration;

use nix::sys::signal::Signal;
use shared::wire::exec::Frame;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::sync::Mutex;

const CHUNK_BYTES: usize = 32 << 10;
/// Between SIGHUP and SIGKILL, for a command whose caller has gone.
const GRACE: Duration = Duration::from_secs(2);
/// A process that is stuck in the kernel is not waited for without end.
const LONGEST_END: Duration = GRACE.saturating_mul(5);
/// What ends the input of a terminal: Ctrl-D.
pub const END_OF_TEXT: &[u8] = &[4];

pub struct FrameReader<R> {
    source: R,
    pending: Vec<u8>,
}

pub type Incoming = FrameReader<Receiver>;

impl<R: AsyncRead + Unpin> FrameReader<R> {
    pub fn new(source: R) -> Self {
        Self { source, pending: Vec::new() }
    }

    /// `None` at the end, or at bytes that are no frame. Nothing is lost if it is cancelled.
    pub async fn next(&mut self) -> Option<Frame> {
        loop {
            if let Some(frame) = Frame::take(&mut self.pending).ok()? {
                return Some(frame);
            }
            self.pending.reserve(CHUNK_BYTES);
            self.source.read_buf(&mut self.pending).await.ok().filter(|count| *count > 0)?;
        }
    }
}

/// With the bytes of a frame whose writing was cancelled, which go before the next.
pub struct Outgoing(Mutex<(Sender, Vec<u8>)>);

impl Outgoing {
    pub fn new(pipe: Sender) -> Self {
        Self(Mutex::new((pipe, Vec::new())))
    }

    /// If the agent has gone, the shim hears of it by a signal.
    pub async fn send(&self, frame: Frame) {
        let (pipe, unsent) = &mut *self.0.lock().await;
        unsent.extend(frame.encode());
        while !unsent.is_empty() {
            let count = pipe.write(unsent).await.unwrap_or(unsent.len());
            unsent.drain(..count);
        }
    }

    /// Until `source` ends.
    pub async fn pass_on(&self, mut source: impl AsyncRead + Unpin, frame: fn(Vec<u8>) -> Frame) {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let Ok(count @ 1..) = source.read(&mut buffer).await {
            self.send(frame(buffer[..count].into())).await;
        }
    }
}

/// `signal` sends one to what is left of a command, and says whether there was anything.
pub async fn end_all(mut signal: impl FnMut(Option<Signal>) -> bool) {
    let began = tokio::time::Instant::now();
    let mut next = Some(Signal::SIGHUP);
    while signal(next) && began.elapsed() < LONGEST_END {
        tokio::time::sleep(Duration::from_millis(20)).await;
        next = (began.elapsed() >= GRACE).then_some(Signal::SIGKILL);
    }
}
