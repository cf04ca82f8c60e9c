//! Sends the coordinator those of a plan's artifacts that it lacks, with a bar on a terminal.

use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use shared::api::plan::Plan;
use shared::spec::service::Artifact;
use shared::wire::Problem;
use transport::routes::coordinator::{HasBlob, PutBlob};

use crate::connection::{BRIEFLY, Connection};
use crate::input::Bundle;

pub async fn upload(
    connection: &Connection,
    plan: &Plan,
    bundle: Option<&Bundle>,
) -> Result<(), Problem> {
    let Some(bundle) = bundle else { return Ok(()) };
    let mut lacking = Vec::new();
    for artifact in &plan.artifacts {
        let digest = artifact.digest;
        // A key goes from memory, so that no copy of it is left in a temporary folder.
        if let Some(pem) = bundle.key_of(digest) {
            connection.execute(PutBlob::request(&digest, pem.0.to_string().into())).await?;
        }
        if let Some(file) = bundle.file_of(digest)
            && !connection.execute(HasBlob::request(&digest)).await?
        {
            lacking.push((artifact, file));
        }
    }
    if lacking.is_empty() { Ok(()) } else { send(connection, lacking).await }
}

pub async fn send(
    connection: &Connection,
    lacking: Vec<(&Artifact, &Path)>,
) -> Result<(), Problem> {
    let (bar, mut done) = (bar(lacking.iter().map(|(artifact, _)| artifact.size.0).sum()), 0);
    for (artifact, file) in lacking {
        let bar = bar.clone();
        let on_sent = move |sent| bar.set_position(done + sent);
        let send = connection.retry(BRIEFLY, async |client| {
            // A try whose answer was lost may have brought it.
            if client.execute(HasBlob::request(&artifact.digest)).await? {
                return Ok(());
            }
            client.upload_blob_counting(PutBlob, artifact.digest, file, on_sent.clone()).await
        });
        send.await?;
        done += artifact.size.0;
    }
    bar.finish_and_clear();
    Ok(())
}

/// It draws on standard error, and only if that is a terminal.
fn bar(size: u64) -> ProgressBar {
    let look = ProgressStyle::with_template(
        "Sending {bar:20.green/dim} {bytes}/{total_bytes} {bytes_per_sec}",
    );
    ProgressBar::new(size)
        .with_style(look.expect("the template is valid").progress_chars("━━─"))
        .with_finish(ProgressFinish::AndClear)
}
