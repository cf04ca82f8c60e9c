//! Has the fleet file's own reader judge each table, so that what is written is always valid.

use std::path::Path;

use shared::base::digest::Digest;
use shared::base::text::Invalid;
use shared::base::units::Size;
use shared::fleet_file::{self, Attachments, ImageFile, NoAttachments, ShippedImage};
use shared::invalid;
use shared::spec::edge::Certificate;
use shared::spec::secret::FileKind;
use shared::spec::service::Artifact;
use shared::spec::traffic::CaBundle;

use super::draft::{NoteKind, TableDraft};
use crate::input::{self, read_up_to};

/// Each key comes after those that it depends on.
#[rustfmt::skip]
const ORDER: [&str; 20] = [
    "image", "port", "route", "replicas", "uses", "entrypoint", "command", "user", "init", "stop_grace", "stop_signal",
    "cpu", "memory", "limits", "placement", "health", "env_file", "secrets", "env", "volumes",
];

/// The files beside the fleet file. A local image is known to exist, and is not packed.
struct Beside<'a>(&'a Path);

impl Attachments for Beside<'_> {
    fn artifact(&mut self, path: &str) -> Result<Artifact, Invalid> {
        NoAttachments.artifact(path)
    }

    fn certificate(&mut self, chain: &str, key: Option<&str>) -> Result<Certificate, Invalid> {
        NoAttachments.certificate(chain, key)
    }

    fn ca_bundle(&mut self, path: &str) -> Result<CaBundle, Invalid> {
        NoAttachments.ca_bundle(path)
    }

    fn file(&mut self, path: &str, limit: Size) -> Result<Vec<u8>, Invalid> {
        let file = Some(self.0.join(path)).filter(|file| file.is_file());
        match read_up_to(&file.ok_or(invalid!("{path} is not a file"))?, limit.0) {
            Ok(bytes) if bytes.len() as u64 <= limit.0 => Ok(bytes),
            Ok(_) => Err(invalid!("{path} is over the limit of {limit}")),
            Err(error) => Err(invalid!("cannot read {path}: {error}")),
        }
    }

    fn image(&mut self, image: &ImageFile) -> Result<ShippedImage, Invalid> {
        if let ImageFile::Build(build, _) = image {
            input::image::check_build(build, self.0).map_err(|error| invalid!("{error:#}"))?;
        }
        Ok(ShippedImage::stand_in())
    }

    fn needs_shipping(&mut self, path: &str) -> bool {
        input::needs_shipping(&self.0.join(path))
    }

    fn ship(&mut self, path: &str) -> Result<(Artifact, FileKind), Invalid> {
        let stand_in = Artifact { digest: Digest::of(path), size: Size(0) };
        match self.0.join(path) {
            found if found.is_dir() => Ok((stand_in, FileKind::Folder)),
            found if found.is_file() => Ok((stand_in, FileKind::File)),
            _ => Err(invalid!("{path} is not a file or a folder")),
        }
    }
}

pub fn first_error(fleet_file: &str, dir: &Path) -> Option<String> {
    let read = fleet_file::read("", fleet_file.as_bytes(), &Default::default(), &mut Beside(dir));
    read.err().map(|error| error.message)
}

/// Takes out each key that the reader refuses, and notes why.
pub fn keep_what_is_valid(draft: &mut TableDraft, dir: &Path) {
    let rank = |key: &str| ORDER.iter().position(|it| key.split('.').next() == Some(it));
    draft.entries.sort_by_key(|entry| rank(&entry.key).unwrap_or(ORDER.len()));
    if first_error(&draft.to_toml(), dir).is_none() {
        return;
    }
    for entry in std::mem::take(&mut draft.entries) {
        let line = entry.line;
        draft.entries.push(entry);
        if let Some(why) = first_error(&draft.to_toml(), dir) {
            draft.entries.pop();
            draft.note_line(NoteKind::Dropped, line, why);
        }
    }
}
