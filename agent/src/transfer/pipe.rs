//! Joins HTTP bodies to work on a blocking thread, a few pieces at a time.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

use actix_web::HttpResponse;
use actix_web::web::{Buf, Bytes, Payload};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use super::frames::Frame;

const QUEUED_PIECES: usize = 4;
const BUFFER_BYTES: usize = 256 << 10;

struct Sink(mpsc::Sender<Bytes>);

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Bytes::copy_from_slice(bytes));
        sent.map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A failure becomes the stream's last frame, so that its cause reaches the operator.
pub fn respond(
    work: impl FnOnce(&mut dyn Write) -> anyhow::Result<()> + Send + 'static,
) -> HttpResponse {
    let (sender, mut receiver) = mpsc::channel(QUEUED_PIECES);
    tokio::task::spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(BUFFER_BYTES, Sink(sender));
        // These fail only when nobody listens any more.
        let _ = work(&mut out).or_else(|error| Frame::Failed(format!("{error:#}")).write(&mut out));
        let _ = out.flush();
    });
    let pieces = stream::poll_fn(move |context| receiver.poll_recv(context));
    HttpResponse::Ok()
        .content_type("application/octet-stream")
        .streaming(pieces.map(io::Result::Ok))
}

struct Source {
    pieces: mpsc::Receiver<Bytes>,
    current: Bytes,
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            let Some(next) = self.pieces.blocking_recv() else { return Ok(0) };
            self.current = next;
        }
        let count = buffer.len().min(self.current.len());
        self.current.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}

pub async fn consume<T: Send + 'static>(
    mut body: Payload,
    work: impl FnOnce(&mut dyn BufRead) -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let (sender, pieces) = mpsc::channel(QUEUED_PIECES);
    let mut input =
        BufReader::with_capacity(BUFFER_BYTES, Source { pieces, current: Bytes::new() });
    let worker = tokio::task::spawn_blocking(move || work(&mut input));
    // After a failure the rest is read and dropped, or the sender would see only a closed connection.
    while let Some(Ok(piece)) = body.next().await {
        let _ = sender.send(piece).await;
    }
    drop(sender);
    worker.await?
}
