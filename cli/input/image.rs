//! Packs the images that only this machine has, so that no registry is needed.

mod build;
mod context;
mod destination;
mod fingerprint;
mod ignore;
mod saved;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufReader, Seek, Write};
use std::path::{Path, PathBuf};

use agent::docker::{DEFAULT_SOCKET, Docker};
use anyhow::{Context, ensure};
pub use context::is_ignored;
pub use destination::Destination;
use reqwest::Method;
use saved::{MAX_IMAGE_SIZE, Origin, SavedImage};
use shared::fleet_file::{Build, ImageFile, ShippedImage};
use shared::spec::image::ImageName;

use super::artifact::{self, Packed};

/// Each is packed once, however many services name it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Local(ImageName),
    Archive(PathBuf),
    /// With whole paths, and with the platform that was chosen.
    Build(Build),
}

#[derive(Default)]
pub struct Images {
    /// Until that is known, a build is only checked.
    pub destination: Option<Destination>,
    pub are_named: bool,
    saved: BTreeMap<Source, SavedImage>,
}

impl Images {
    pub fn blobs(&self) -> impl Iterator<Item = &Packed> {
        self.saved.values().flat_map(SavedImage::blobs)
    }

    pub fn pack(
        &mut self,
        image: &ImageFile,
        base: &Path,
        left_out: &BTreeSet<PathBuf>,
    ) -> anyhow::Result<ShippedImage> {
        self.are_named = true;
        let source = match image {
            ImageFile::Local(name) => Source::Local(name.clone()),
            ImageFile::Archive(path) => Source::Archive(base.join(path)),
            ImageFile::Build(build, placement) => {
                let mut build = build::check(build, base)?;
                let Some(to) = &self.destination else { return Ok(ShippedImage::stand_in()) };
                build.platform = build.platform.or_else(|| to.platform_for(placement));
                Source::Build(build)
            }
        };
        let saved = match self.saved.entry(source.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(save(&source, left_out)?),
        };
        if saved.has_layers() && self.destination.as_ref().is_some_and(|to| !to.takes_layers) {
            let whole = pack_whole(&source, saved);
            saved.make_whole(
                whole.context("until every agent is upgraded, it goes as one archive")?,
            );
        }
        Ok(saved.shipped())
    }
}

fn save(source: &Source, left_out: &BTreeSet<PathBuf>) -> anyhow::Result<SavedImage> {
    let read = |file: File| SavedImage::read(BufReader::new(file), Origin::Given);
    match source {
        Source::Local(name) => read(download(name)?),
        Source::Archive(path) => read(File::open(&artifact::pack(path, &BTreeSet::new())?.file)?),
        Source::Build(build) => build::run(build, left_out),
    }
}

/// Byte for byte as the first release packs it, since to its coordinator another archive is a change.
fn pack_whole(source: &Source, saved: &SavedImage) -> anyhow::Result<Packed> {
    match source {
        Source::Local(name) => artifact::pack_tar(name.as_str(), BufReader::new(download(name)?)),
        Source::Archive(path) => artifact::pack(path, &BTreeSet::new()),
        Source::Build(_) => saved.join(),
    }
}

pub fn socket() -> anyhow::Result<PathBuf> {
    match std::env::var("DOCKER_HOST").unwrap_or_default().as_str() {
        "" => Ok(DEFAULT_SOCKET.into()),
        host => Ok(host.strip_prefix("unix://").context(
            "DOCKER_HOST is not a unix:// socket; use `docker save`, and `image = { archive = … }`",
        )?.into()),
    }
}

/// From the local Docker. It is saved by its id, so that it brings no tag to the nodes.
fn download(name: &ImageName) -> anyhow::Result<File> {
    let mut file = tempfile::tempfile().context("cannot make a temporary file")?;
    let download = async {
        let docker = Docker::new(&socket()?)?;
        let image = docker.inspect("images", name.as_str()).await?;
        let image = image.with_context(|| format!("this machine's Docker has no image {name}"))?;
        let path = format!("/images/{}/get", image["Id"].as_str().unwrap_or_default());
        let (mut response, mut size) = (docker.send(docker.lengthy(Method::GET, &path)).await?, 0);
        while let Some(chunk) = response.chunk().await? {
            size += chunk.len() as u64;
            ensure!(size <= MAX_IMAGE_SIZE.0, "{name} is over the limit of {MAX_IMAGE_SIZE}");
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
    file.rewind()?;
    Ok(file)
}
