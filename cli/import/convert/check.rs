//! Has the fleet file's own reader judge each table, so that what is written is always valid.

use shared::base::digest::Digest;
use shared::base::text::Invalid;
use shared::base::units::Size;
use shared::fleet_file::{self, Attachments, FileError, ImageFile, NoAttachments, ShippedImage};
use shared::invalid;
use shared::spec::edge::Certificate;
use shared::spec::secret::FileKind;
use shared::spec::service::Artifact;
use shared::spec::traffic::CaBundle;

use super::Target;
use super::draft::{NoteKind, TableDraft};
use crate::input::{self, read_up_to};

/// Each key comes after those that it depends on.
#[rustfmt::skip]
const ORDER: [&str; 24] = [
    "image", "entrypoint", "command", "before_deploy", "port", "ports", "protocol", "route", "replicas", "aliases", "uses",
    "cpu", "memory", "limits", "placement", "health", "env_file", "secrets", "env", "volumes", "separate_data",
    "scratch", "mounts", "files",
];

/// The files beside the fleet file. Nothing is built or packed.
struct Beside<'a> {
    out: &'a Target,
    /// Those that are yet to be written.
    attached: &'a [(String, String)],
}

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
        if let Some((_, text)) = self.attached.iter().find(|(name, _)| name == path) {
            return Ok(text.clone().into());
        }
        let file = Some(self.out.dir.join(path)).filter(|file| file.is_file());
        match read_up_to(&file.ok_or(invalid!("{path} is not a file"))?, limit.0) {
            Ok(bytes) if bytes.len() as u64 <= limit.0 => Ok(bytes),
            Ok(_) => Err(invalid!("{path} is over the limit of {limit}")),
            Err(error) => Err(invalid!("cannot read {path}: {error}")),
        }
    }

    fn image(&mut self, _: &ImageFile) -> Result<ShippedImage, Invalid> {
        Ok(ShippedImage::stand_in())
    }

    fn needs_shipping(&mut self, path: &str) -> bool {
        input::needs_shipping(&self.out.dir.join(path))
    }

    fn ship(&mut self, path: &str) -> Result<(Artifact, FileKind), Invalid> {
        let stand_in = Artifact { digest: Digest::of(path), size: Size(0) };
        match self.out.dir.join(path) {
            found if found.is_dir() => Ok((stand_in, FileKind::Folder)),
            found if found.is_file() => Ok((stand_in, FileKind::File)),
            _ => Err(invalid!("{path} is not a file or a folder")),
        }
    }
}

pub fn first_error(
    fleet_file: &str,
    out: &Target,
    attached: &[(String, String)],
) -> Option<String> {
    let read = fleet_file::read(
        "",
        fleet_file.as_bytes(),
        &Default::default(),
        &mut Beside { out, attached },
    );
    read.err().map(|error| error.message)
}

/// Takes out each key that the reader refuses, and notes why. It cannot do without its image.
pub fn keep_what_is_valid(draft: &mut TableDraft, out: &Target) -> Result<(), FileError> {
    let rank = |key: &str| ORDER.iter().position(|it| key.split('.').next() == Some(it));
    draft.entries.sort_by_key(|entry| rank(&entry.key).unwrap_or(ORDER.len()));
    if first_error(&draft.to_toml(), out, &draft.attachments).is_none() {
        return Ok(());
    }
    for entry in std::mem::take(&mut draft.entries) {
        let from = entry.from.clone();
        draft.entries.push(entry);
        if let Some(why) = first_error(&draft.to_toml(), out, &draft.attachments) {
            if draft.entries.pop().is_some_and(|entry| entry.key == "image") {
                return Err(from.error(why));
            }
            draft.note_at(NoteKind::Dropped, &from, why);
        }
    }
    Ok(())
}
