//! Reads a fleet file from disk, with the files that it names.

mod artifact;
pub mod image;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use artifact::Packed;
use shared::base::digest::Digest;
use shared::base::text::{self, Invalid};
use shared::base::units::Size;
use shared::fleet_file::{
    self, Attachments, FileError, FleetFile, ImageFile, MAX_FILE_SIZE, ShippedImage,
};
use shared::invalid;
use shared::spec::edge::{Certificate, Keyring, MAX_CERTIFICATE_SIZE, SecretPem};
use shared::spec::service::Artifact;
use shared::spec::traffic::CaBundle;
use transport::pki::site_certificate;

use crate::flags::Vars;

/// Reads one byte past `limit`, so that the caller can tell a file that is too long.
pub fn read_up_to(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Text as UTF-8 without a byte-order mark. Other bytes stay as they are, for their parser to judge.
pub fn as_utf8(bytes: &[u8]) -> Cow<'_, [u8]> {
    match text::decode(bytes) {
        Ok(Cow::Borrowed(text)) => text.as_bytes().into(),
        Ok(Cow::Owned(text)) => text.into_bytes().into(),
        Err(_) => bytes.into(),
    }
}

pub fn read_named(path: &Path, limit: u64) -> Result<Vec<u8>, FileError> {
    read_up_to(path, limit).map_err(|error| {
        FileError::whole(&path.to_string_lossy(), format!("cannot read it: {error}"))
    })
}

/// The artifacts that a fleet file names, packed and waiting to be uploaded.
#[derive(Default)]
pub struct Bundle {
    base: PathBuf,
    packed: BTreeMap<PathBuf, Packed>,
    images: BTreeMap<shared::spec::image::ImageName, Packed>,
    keys: Keyring,
    /// A pipe cannot be read a second time.
    files: BTreeMap<PathBuf, Vec<u8>>,
    /// Files with secrets, which no folder's artifact has.
    private: BTreeSet<PathBuf>,
    /// One of them was named only after a folder that has it was packed.
    is_tainted: bool,
}

impl Bundle {
    pub fn key_of(&self, digest: Digest) -> Option<&SecretPem> {
        self.keys.get(&digest)
    }

    pub fn file_of(&self, digest: Digest) -> Option<&Path> {
        self.packed
            .values()
            .chain(self.images.values())
            .find(|packed| packed.artifact.digest == digest)
            .map(|packed| &*packed.file)
    }
}

impl Attachments for Bundle {
    fn keep_out_of_artifacts(&mut self, path: &str) {
        let Ok(path) = self.base.join(path).canonicalize() else { return };
        let is_packed =
            self.packed.keys().any(|dir| dir.canonicalize().is_ok_and(|dir| path.starts_with(dir)));
        self.is_tainted |= self.private.insert(path) && is_packed;
    }

    fn artifact(&mut self, path: &str) -> Result<Artifact, Invalid> {
        if path.is_empty() {
            return Err(invalid!("the path is empty; \".\" is the fleet file's own folder"));
        }
        let path = self.base.join(path);
        if !self.packed.contains_key(&path) {
            let packed =
                artifact::pack(&path, &self.private).map_err(|error| invalid!("{error:#}"))?;
            self.packed.insert(path.clone(), packed);
        }
        Ok(self.packed[&path].artifact)
    }

    fn image(&mut self, image: &ImageFile) -> Result<ShippedImage, Invalid> {
        let packed = match image {
            ImageFile::Archive(path) => {
                self.artifact(path)?;
                &self.packed[&self.base.join(path)]
            }
            ImageFile::Local(name) => match self.images.entry(name.clone()) {
                std::collections::btree_map::Entry::Occupied(known) => known.into_mut(),
                std::collections::btree_map::Entry::Vacant(new) => {
                    new.insert(image::save(name).map_err(|error| invalid!("{error:#}"))?)
                }
            },
        };
        image::describe(packed).map_err(|error| invalid!("{error:#}"))
    }

    fn certificate(&mut self, chain: &str, key: Option<&str>) -> Result<Certificate, Invalid> {
        self.keep_out_of_artifacts(key.unwrap_or(chain));
        let chain_file = self.file(chain, MAX_CERTIFICATE_SIZE)?;
        let key_file = key.map(|key| self.file(key, MAX_CERTIFICATE_SIZE)).transpose()?;
        let read = site_certificate::read(&chain_file, key_file.as_ref().unwrap_or(&chain_file));
        let (certificate, pem) = read.map_err(|error| invalid!("{chain}: {error:#}"))?;
        self.keys.insert(certificate.pem.digest, pem);
        Ok(certificate)
    }

    fn ca_bundle(&mut self, path: &str) -> Result<CaBundle, Invalid> {
        site_certificate::ca_bundle(&self.file(path, MAX_FILE_SIZE)?)
            .map_err(|error| invalid!("{path}: {error:#}"))
    }

    fn file(&mut self, path: &str, limit: Size) -> Result<Vec<u8>, Invalid> {
        let path = self.base.join(path);
        match self.files.get(&path).cloned().map_or_else(|| read_up_to(&path, limit.0), Ok) {
            Ok(bytes) if bytes.len() as u64 <= limit.0 => {
                Ok(self.files.entry(path).or_insert(bytes).clone())
            }
            Ok(_) => Err(invalid!("{} is over the limit of {limit}", path.display())),
            Err(error) => Err(invalid!("cannot read {}: {error}", path.display())),
        }
    }
}

pub fn parse(path: &Path, bytes: &[u8], vars: &Vars) -> Result<(FleetFile, Bundle), FileError> {
    let mut bundle =
        Bundle { base: path.parent().unwrap_or(Path::new("")).to_owned(), ..Bundle::default() };
    let vars = vars.vars.iter().cloned().collect();
    let mut file = fleet_file::read(&path.to_string_lossy(), bytes, &vars, &mut bundle)?;
    if bundle.is_tainted {
        bundle.packed.clear();
        file = fleet_file::read(&path.to_string_lossy(), bytes, &vars, &mut bundle)?;
    }
    Ok((file, bundle))
}

pub fn load(path: &Path, vars: &Vars) -> Result<(FleetFile, Bundle), FileError> {
    parse(path, &read_named(path, MAX_FILE_SIZE.0)?, vars)
}
