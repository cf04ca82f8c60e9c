//! Artifacts on disk, named by their digest. They are streamed, never held in memory.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use shared::base::digest::{Digest, Hasher};
use shared::base::units::Size;
use shared::spec::service::MAX_ARTIFACT_SIZE;
use shared::wire::{Problem, ProblemCode};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};

use crate::{ballast, disk};

/// An upload that sends nothing for this long is given up.
const STALL: Duration = Duration::from_secs(60);
/// An upload is synced in pieces of this size, since every other sync on the disk may wait behind one.
const SYNC_BYTES: u64 = 4 << 20;

/// How much is kept of the artifacts that are not in use. The most recently used stay.
#[derive(Debug, Clone, Copy)]
pub struct Spare {
    pub age: Duration,
    pub count: usize,
    pub size: Size,
    /// One that was used more recently stays, whatever the count and size.
    pub grace: Duration,
}

/// A file's size, and its content.
pub async fn chunks(
    file: &std::path::Path,
) -> std::io::Result<(u64, impl Stream<Item = std::io::Result<Bytes>> + use<>)> {
    let file = tokio::fs::File::open(file).await?;
    let size = file.metadata().await?.len();
    let chunks = futures_util::stream::try_unfold(file, async |mut file| {
        let mut chunk = Vec::with_capacity(256 << 10);
        let read = file.read_buf(&mut chunk).await?;
        Ok((read > 0).then_some((chunk.into(), file)))
    });
    Ok((size, chunks))
}

#[derive(Debug, Clone)]
pub struct Blobs {
    dir: PathBuf,
}

impl Blobs {
    /// Also removes what unfinished uploads left.
    pub fn open(dir: PathBuf) -> anyhow::Result<Self> {
        disk::create_private_dir(&dir)?;
        for entry in fs::read_dir(&dir)?.flatten() {
            if entry.file_name().to_string_lossy().parse::<Digest>().is_err() {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(Self { dir })
    }

    /// On the disk that holds them.
    pub fn free_space(&self) -> Option<Size> {
        ballast::free_space(&self.dir)
    }

    pub fn path(&self, digest: Digest) -> PathBuf {
        self.dir.join(digest.hex())
    }

    pub fn list(&self) -> BTreeSet<Digest> {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    /// Whether the blob is here. Asking counts as a use, which puts off its removal.
    pub fn touch(&self, digest: Digest) -> bool {
        let file = fs::File::open(self.path(digest));
        file.inspect(|file| drop(file.set_modified(SystemTime::now()))).is_ok()
    }

    pub fn last_use(&self, digest: Digest) -> Option<SystemTime> {
        fs::metadata(self.path(digest)).and_then(|file| file.modified()).ok()
    }

    /// One that no longer has its digest is removed, so that it is sent again. This may block.
    pub fn verify(&self, digest: Digest) -> anyhow::Result<PathBuf> {
        let (path, mut hasher) = (self.path(digest), Hasher::default());
        std::io::copy(&mut fs::File::open(&path)?, &mut hasher)?;
        if hasher.finish() != digest {
            self.remove(digest);
            anyhow::bail!("{} was damaged, and is fetched again", path.display());
        }
        Ok(path)
    }

    pub fn remove(&self, digest: Digest) {
        if let Err(error) = fs::remove_file(self.path(digest)) {
            tracing::warn!("cannot remove {}: {error}", self.path(digest).display());
        }
    }

    /// Removes the blobs that are neither in `keep` nor within `spare`.
    pub fn sweep(&self, keep: &BTreeSet<Digest>, spare: Spare) {
        let describe = |digest: &Digest| {
            let file = fs::metadata(self.path(*digest)).ok()?;
            Some((file.modified().ok()?, file.len(), *digest))
        };
        let mut unused: Vec<_> = self.list().difference(keep).filter_map(describe).collect();
        unused.sort_unstable();
        let mut total = 0;
        for (newer, (used_at, size, digest)) in unused.into_iter().rev().enumerate() {
            total += size;
            let idle = used_at.elapsed().unwrap_or_default();
            let is_excess = newer >= spare.count || total > spare.size.0;
            if idle >= spare.age || (is_excess && idle >= spare.grace) {
                self.remove(digest);
            }
        }
    }

    /// It leaves `reserve` of the disk free.
    pub async fn receive<E: Display>(
        &self,
        digest: Digest,
        body: impl Stream<Item = Result<Bytes, E>> + Unpin,
        reserve: Size,
    ) -> Result<(), Problem> {
        let mut body = body.fuse();
        let stored = self.store(digest, &mut body, reserve).await;
        // A sender that is cut off sees only a broken connection, and would not learn the cause.
        let mut rest = MAX_ARTIFACT_SIZE.0;
        while stored.as_ref().is_err_and(|problem| problem.code == ProblemCode::Storage)
            && let Ok(Some(Ok(chunk))) = tokio::time::timeout(STALL, body.next()).await
            && let Some(left) = rest.checked_sub(chunk.len() as u64)
        {
            rest = left;
        }
        stored
    }

    async fn store<E: Display>(
        &self,
        digest: Digest,
        body: &mut (impl Stream<Item = Result<Bytes, E>> + Unpin),
        reserve: Size,
    ) -> Result<(), Problem> {
        let storage = |error: std::io::Error| {
            Problem::new(
                ProblemCode::Storage,
                format_args!("cannot store artifact {}: {error}", digest.short()),
            )
        };
        let cut_off = |why: &dyn Display| Problem::new(ProblemCode::BadRequest, why);
        let (file, draft) =
            tempfile::NamedTempFile::new_in(&self.dir).map_err(storage)?.into_parts();
        let mut file = BufWriter::with_capacity(256 << 10, tokio::fs::File::from_std(file));
        let (mut hasher, mut size, mut synced) = (Hasher::default(), 0, 0);
        while let Some(chunk) =
            tokio::time::timeout(STALL, body.next()).await.map_err(|e| cut_off(&e))?
        {
            let chunk = chunk.map_err(|error| cut_off(&error))?;
            size += chunk.len() as u64;
            if size > MAX_ARTIFACT_SIZE.0 {
                let detail = format_args!("the artifact is over the limit of {MAX_ARTIFACT_SIZE}");
                return Err(Problem::new(ProblemCode::TooLarge, detail));
            }
            if ballast::free_space(&self.dir).is_some_and(|free| free < reserve) {
                return Err(storage(std::io::Error::other(format!(
                    "the disk is full, but for the last {reserve}"
                ))));
            }
            hasher.update(&chunk);
            file.write_all(&chunk).await.map_err(storage)?;
            if size - synced >= SYNC_BYTES {
                file.flush().await.map_err(storage)?;
                file.get_ref().sync_data().await.map_err(storage)?;
                synced = size;
            }
        }
        let actual = hasher.finish();
        if actual != digest {
            return Err(cut_off(&format_args!("the upload is {actual}, not {digest}")));
        }
        file.flush().await.map_err(storage)?;
        file.get_ref().sync_data().await.map_err(storage)?;
        draft.persist(self.path(digest)).map_err(|error| storage(error.error))?;
        disk::sync_dir(&self.dir).map_err(storage)
    }
}
