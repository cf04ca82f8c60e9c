//! Streams a backup while the coordinator works on.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::web::{Bytes, Data, ReqData};
use futures_util::stream;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::coordinator::{GetBackup, Who};

use super::{ApiState, Caller};

const CHUNK_BYTES: usize = 256 << 10;
/// A reader that stalls is cut off: the store's log cannot be folded in while a snapshot is open.
const STALL: Duration = Duration::from_secs(60);

struct Body {
    chunks: mpsc::Sender<io::Result<Bytes>>,
    runtime: Handle,
    is_cut_off: bool,
}

impl Write for Body {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = Ok(Bytes::copy_from_slice(bytes));
        self.is_cut_off = self.is_cut_off
            || self.runtime.block_on(self.chunks.send_timeout(chunk, STALL)).is_err();
        if self.is_cut_off {
            Err(io::Error::other("the client stopped reading"))
        } else {
            Ok(bytes.len())
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn routes() -> Vec<Handled<Who>> {
    vec![handle(GetBackup, stream)]
}

async fn stream(api: Data<ApiState>, caller: ReqData<Caller>) -> Answer<HttpResponse> {
    let audited = api.audit(&caller, "took a backup".into());
    // A full disk is the worst time to be refused one.
    audited.await.unwrap_or_else(|problem| tracing::warn!("a backup goes unaudited: {problem}"));
    let contents = api.fleet.contents().await?;

    let (chunks, mut received) = mpsc::channel(4);
    let body = Body { chunks: chunks.clone(), runtime: Handle::current(), is_cut_off: false };
    tokio::task::spawn_blocking(move || {
        if let Err(error) = contents.write(BufWriter::with_capacity(CHUNK_BYTES, body)) {
            tracing::error!("a backup failed: {error:#}");
            // If this cannot be sent either, the backup still lacks its checksum.
            let _ = chunks.try_send(Err(io::Error::other(error.to_string())));
        }
    });
    let body = stream::poll_fn(move |context| received.poll_recv(context));
    Ok(HttpResponse::Ok().content_type("application/x-tar").streaming(body))
}
