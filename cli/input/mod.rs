//! Reads a fleet file from disk, with the files that it names.

mod artifact;
pub mod image;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use artifact::Packed;
use image::{Destination, Images};
use shared::base::digest::Digest;
use shared::base::text::{self, Invalid};
use shared::base::units::Size;
use shared::fleet_file::{
    self, Attachments, FileError, FleetFile, ImageFile, MAX_FILE_SIZE, ShippedImage,
};
use shared::invalid;
use shared::spec::edge::{Certificate, Keyring, MAX_CERTIFICATE_SIZE, SecretPem};
use shared::spec::secret::FileKind;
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
    fleet_file: PathBuf,
    base: PathBuf,
    packed: BTreeMap<PathBuf, Packed>,
    /// The entries of `files` that are shipped.
    shipped: BTreeMap<PathBuf, (Packed, FileKind)>,
    images: Images,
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
            .chain(self.shipped.values().map(|(packed, _)| packed))
            .chain(self.images.blobs())
            .find(|packed| packed.artifact.digest == digest)
            .map(|packed| &*packed.file)
    }

    fn beside(fleet_file: &Path) -> Self {
        let base = fleet_file.parent().unwrap_or(Path::new("")).to_owned();
        Self { fleet_file: fleet_file.to_owned(), base, ..Self::default() }
    }

    fn read(&mut self, bytes: &[u8], vars: &Vars) -> Result<FleetFile, FileError> {
        let name = self.fleet_file.to_string_lossy().into_owned();
        let vars = vars.vars.iter().cloned().collect();
        let file = fleet_file::read(&name, bytes, &vars, self)?;
        if !std::mem::take(&mut self.is_tainted) {
            return Ok(file);
        }
        self.packed.clear();
        self.shipped.clear();
        fleet_file::read(&name, bytes, &vars, self)
    }

    /// If so, the file cannot be applied before [`Self::read_for`].
    pub fn ships_images(&self) -> bool {
        self.images.are_named
    }

    /// Reads the fleet file again, now that its images can be built and packed for their nodes.
    pub fn read_for(
        &mut self,
        destination: Destination,
        bytes: &[u8],
        vars: &Vars,
    ) -> Result<FleetFile, FileError> {
        self.images.destination = Some(destination);
        self.read(bytes, vars)
    }

    /// Of a container's folders and its build. With the fleet file in them, each edit of that would
    /// replace the replicas.
    fn left_out(&self) -> BTreeSet<PathBuf> {
        self.private.iter().cloned().chain(self.fleet_file.canonicalize()).collect()
    }

    fn locate(&self, path: &str) -> Result<PathBuf, Invalid> {
        if path.is_empty() {
            return Err(invalid!("the path is empty; \".\" is the fleet file's own folder"));
        }
        Ok(self.base.join(path))
    }
}

impl Attachments for Bundle {
    fn keep_out_of_artifacts(&mut self, path: &str) {
        let Ok(path) = self.base.join(path).canonicalize() else { return };
        let mut dirs = self.packed.keys().chain(self.shipped.keys());
        let is_packed = dirs.any(|dir| dir.canonicalize().is_ok_and(|dir| path.starts_with(dir)));
        self.is_tainted |= self.private.insert(path) && is_packed;
    }

    fn artifact(&mut self, path: &str) -> Result<Artifact, Invalid> {
        let path = self.locate(path)?;
        if !self.packed.contains_key(&path) {
            let packed =
                artifact::pack(&path, &self.private).map_err(|error| invalid!("{error:#}"))?;
            self.packed.insert(path.clone(), packed);
        }
        Ok(self.packed[&path].artifact)
    }

    fn image(&mut self, image: &ImageFile) -> Result<ShippedImage, Invalid> {
        let left_out = self.left_out();
        self.images.pack(image, &self.base, &left_out).map_err(|error| invalid!("{error:#}"))
    }

    fn needs_shipping(&mut self, path: &str) -> bool {
        needs_shipping(&self.base.join(path))
    }

    fn ship(&mut self, path: &str) -> Result<(Artifact, FileKind), Invalid> {
        let path = self.locate(path)?;
        if !self.shipped.contains_key(&path) {
            let packed = artifact::pack_as_it_is(&path, &self.left_out());
            self.shipped.insert(path.clone(), packed.map_err(|error| invalid!("{error:#}"))?);
        }
        let (packed, kind) = &self.shipped[&path];
        Ok((packed.artifact, *kind))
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

/// Whether it is a folder, or a file that may be run.
pub fn needs_shipping(path: &Path) -> bool {
    let may_be_run = |it: &std::fs::Metadata| it.is_file() && it.permissions().mode() & 0o111 != 0;
    path.metadata().is_ok_and(|it| it.is_dir() || may_be_run(&it))
}

/// It builds nothing.
pub fn parse(path: &Path, bytes: &[u8], vars: &Vars) -> Result<(FleetFile, Bundle), FileError> {
    let mut bundle = Bundle::beside(path);
    Ok((bundle.read(bytes, vars)?, bundle))
}

/// With its images built for a fleet on this machine.
pub fn load_to_run_here(path: &Path, vars: &Vars) -> Result<(FleetFile, Bundle), FileError> {
    let bytes = read_named(path, MAX_FILE_SIZE.0)?;
    let (mut file, mut bundle) = parse(path, &bytes, vars)?;
    if bundle.ships_images() {
        file = bundle.read_for(Destination::this_machine(), &bytes, vars)?;
    }
    Ok((file, bundle))
}

pub fn load(path: &Path, vars: &Vars) -> Result<(FleetFile, Bundle), FileError> {
    parse(path, &read_named(path, MAX_FILE_SIZE.0)?, vars)
}
