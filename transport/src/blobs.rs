//! Artifacts on disk, named by their digest. They are streamed, never held in memory.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use actix_web::web::Payload;
use futures_util::StreamExt;
use shared::digest::{Digest, Hasher};
use shared::service::MAX_ARTIFACT_SIZE;
use shared::units::Size;
use shared::wire::{Problem, ProblemCode};
use tokio::io::{AsyncWriteExt, BufWriter};

use crate::disk;

/// An upload that sends nothing for this long is given up.
const STALL: Duration = Duration::from_secs(60);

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
    fn free_space(&self) -> Option<Size> {
        let disk = nix::sys::statvfs::statvfs(&self.dir).ok()?;
        Some(Size(disk.blocks_available().saturating_mul(disk.fragment_size())))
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

    /// Removes the blobs that are not in `keep` and have not been used for `age`.
    pub fn sweep(&self, keep: &BTreeSet<Digest>, age: Duration) {
        for path in self.list().difference(keep).map(|digest| self.path(*digest)) {
            let idle = fs::metadata(&path).and_then(|file| file.modified()).map(|at| at.elapsed());
            if matches!(idle, Ok(Ok(idle)) if idle >= age)
                && let Err(error) = fs::remove_file(&path)
            {
                tracing::warn!("cannot remove {}: {error}", path.display());
            }
        }
    }

    /// It leaves `reserve` of the disk free.
    pub async fn receive(
        &self,
        digest: Digest,
        mut body: Payload,
        reserve: Size,
    ) -> Result<(), Problem> {
        let storage = |error: std::io::Error| {
            Problem::new(
                ProblemCode::Storage,
                format_args!("cannot store artifact {}: {error}", digest.short()),
            )
        };
        let cut_off = |why: &dyn std::fmt::Display| Problem::new(ProblemCode::BadRequest, why);
        let (file, draft) =
            tempfile::NamedTempFile::new_in(&self.dir).map_err(storage)?.into_parts();
        let mut file = BufWriter::with_capacity(256 << 10, tokio::fs::File::from_std(file));
        let (mut hasher, mut size) = (Hasher::default(), 0);
        while let Some(chunk) =
            tokio::time::timeout(STALL, body.next()).await.map_err(|e| cut_off(&e))?
        {
            let chunk = chunk.map_err(|error| cut_off(&error))?;
            size += chunk.len() as u64;
            if size > MAX_ARTIFACT_SIZE.0 {
                let detail = format_args!("the artifact is over the limit of {MAX_ARTIFACT_SIZE}");
                return Err(Problem::new(ProblemCode::TooLarge, detail));
            }
            if self.free_space().is_some_and(|free| free < reserve) {
                return Err(storage(std::io::Error::other(format!(
                    "the disk is full, but for the last {reserve}"
                ))));
            }
            hasher.update(&chunk);
            file.write_all(&chunk).await.map_err(storage)?;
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
