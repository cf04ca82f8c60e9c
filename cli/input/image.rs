//! Packs an image that only this machine has as an artifact, so that no registry is needed.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use agent::docker::{DEFAULT_SOCKET, Docker};
use anyhow::{Context, bail, ensure};
use reqwest::Method;
use serde_json::Value;
use shared::base::digest::Digest;
use shared::fleet_file::ShippedImage;
use shared::spec::image::{ImageName, declared};
use shared::spec::service::MAX_ARTIFACT_SIZE;

use super::artifact::{self, Packed};

const MAX_DOCUMENT_BYTES: u64 = 4 << 20;

pub fn socket() -> anyhow::Result<PathBuf> {
    match std::env::var("DOCKER_HOST").unwrap_or_default().as_str() {
        "" => Ok(DEFAULT_SOCKET.into()),
        host => Ok(host.strip_prefix("unix://").context(
            "DOCKER_HOST is not a unix:// socket; use `docker save`, and `image = { archive = … }`",
        )?.into()),
    }
}

/// From the local Docker. It is saved by its id, so that it brings no tag to the nodes.
pub fn save(name: &ImageName) -> anyhow::Result<Packed> {
    let mut file = tempfile::Builder::new().suffix(".tar").tempfile()?;
    let download = async {
        let docker = Docker::new(&socket()?)?;
        let image = docker.inspect("images", name.as_str()).await?;
        let image = image.with_context(|| format!("this machine's Docker has no image {name}"))?;
        let path = format!("/images/{}/get", image["Id"].as_str().unwrap_or_default());
        let (mut response, mut size) = (docker.send(docker.lengthy(Method::GET, &path)).await?, 0);
        while let Some(chunk) = response.chunk().await? {
            size += chunk.len() as u64;
            ensure!(size <= MAX_ARTIFACT_SIZE.0, "{name} is over the limit of {MAX_ARTIFACT_SIZE}");
            file.write_all(&chunk)?;
        }
        Ok(())
    };
    // The fleet file's reader is not async, and its caller's thread has a runtime already.
    let downloaded = std::thread::scope(|scope| {
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
        scope.spawn(move || runtime()?.block_on(download)).join()
    });
    downloaded.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    artifact::pack(file.path(), &Default::default())
}

fn member(archive: &Path, name: &str) -> anyhow::Result<Vec<u8>> {
    for entry in tar::Archive::new(File::open(archive)?).entries_with_seek()? {
        let entry = entry?;
        if entry.path()? == Path::new(name) {
            let mut bytes = Vec::new();
            entry.take(MAX_DOCUMENT_BYTES).read_to_end(&mut bytes)?;
            return Ok(bytes);
        }
    }
    bail!("it has no {name}, so it is not what `docker save` writes")
}

pub fn describe(packed: &Packed) -> anyhow::Result<ShippedImage> {
    let images: Vec<Value> = serde_json::from_slice(&member(&packed.file, "manifest.json")?)
        .context("its manifest.json cannot be read")?;
    let [image] = &images[..] else { bail!("it holds {} images, not one", images.len()) };
    let configuration = member(&packed.file, image["Config"].as_str().unwrap_or("configuration"))?;
    Ok(ShippedImage {
        archive: packed.artifact,
        id: Digest::of(&configuration),
        declared: declared(&configuration)?,
    })
}
