//! Takes apart what `docker save` wrote: a blob for each layer, and a small archive with the rest.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};

use agent::docker::archive::{self, Part};
use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use shared::base::digest::Digest;
use shared::base::units::Size;
use shared::fleet_file::ShippedImage;
use shared::spec::image::{Declared, MAX_LAYERS, declared};
use tar::EntryType;

use super::fingerprint;
use crate::input::artifact::{self, FIXED_TIME, Packed};

pub const MAX_IMAGE_SIZE: Size = Size(32 << 30);
const MAX_DOCUMENT_SIZE: Size = Size(4 << 20);
const MAX_MEMBERS: usize = 5000;
const MAX_LINKS: usize = 8;
const MANIFEST: &str = "manifest.json";

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// It is known by its configuration, and keeps its tags.
    Given,
    /// It is known by its content, since another build of that has other times in it.
    Built,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Manifest {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

pub struct SavedImage {
    id: Digest,
    pub declared: Declared,
    archive: Packed,
    layers: Vec<Packed>,
}

#[derive(Default)]
struct Members {
    files: BTreeMap<PathBuf, Packed>,
    /// A layer that comes twice may be a link.
    links: BTreeMap<PathBuf, PathBuf>,
}

/// Only ever a key: nothing is written there.
fn plain(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => plain.push(name),
            Component::ParentDir => drop(plain.pop()),
            _ => {}
        }
    }
    plain
}

impl Members {
    fn read(saved: impl Read) -> anyhow::Result<Self> {
        let (mut members, mut total) = (Self::default(), 0u64);
        for (count, entry) in tar::Archive::new(saved).entries()?.enumerate() {
            let mut entry = entry.context("it is not a whole tar archive")?;
            ensure!(count < MAX_MEMBERS, "it has more than {MAX_MEMBERS} entries");
            total = total.saturating_add(entry.size());
            ensure!(total <= MAX_IMAGE_SIZE.0, "it is over the limit of {MAX_IMAGE_SIZE}");
            let (name, size) = (plain(&entry.path()?), entry.size());
            let target = entry.link_name()?.unwrap_or_default().into_owned();
            match entry.header().entry_type() {
                EntryType::Regular => {
                    let file = artifact::store(|sink| Ok(io::copy(&mut entry, sink).map(drop)?));
                    let file =
                        file.with_context(|| format!("cannot pack its {}", name.display()))?;
                    ensure!(file.artifact.size.0 == size, "it is cut off");
                    members.files.insert(name, file);
                }
                EntryType::Symlink => {
                    members.links.insert(name.clone(), plain(&name.join("..").join(target)));
                }
                EntryType::Link => drop(members.links.insert(name, plain(&target))),
                _ => {}
            }
        }
        Ok(members)
    }

    fn find(&self, name: &str) -> anyhow::Result<&Packed> {
        let first = plain(name.as_ref());
        let names = std::iter::successors(Some(&first), |name| self.links.get(*name));
        (names.take(MAX_LINKS).find_map(|name| self.files.get(name)))
            .with_context(|| format!("it has no {name}, so it is not what `docker save` writes"))
    }

    fn document(&self, name: &str) -> anyhow::Result<Vec<u8>> {
        let Packed { artifact, file } = self.find(name)?;
        ensure!(
            artifact.size <= MAX_DOCUMENT_SIZE,
            "its {name} is over the limit of {MAX_DOCUMENT_SIZE}"
        );
        Ok(fs::read(file)?)
    }
}

impl SavedImage {
    pub fn read(saved: impl Read, origin: Origin) -> anyhow::Result<Self> {
        let members = Members::read(saved)?;
        let images: Vec<Manifest> = serde_json::from_slice(&members.document(MANIFEST)?)
            .context("its manifest.json cannot be read")?;
        let [image] = &images[..] else { bail!("it holds {} images, not one", images.len()) };
        let configuration = members.document(&image.config)?;
        let layers = image.layers.iter().flatten().map(|name| members.find(name));
        let layers = layers.collect::<anyhow::Result<Vec<_>>>()?;
        ensure!(layers.len() <= MAX_LAYERS, "it has more than {MAX_LAYERS} layers");

        let id = match origin {
            Origin::Given => Digest::of(&configuration),
            Origin::Built => fingerprint::of_image(&configuration, &layers)?,
        };
        let order: Vec<_> = layers.iter().map(|layer| layer.artifact.digest).collect();
        let manifest = Manifest {
            config: format!("{}.json", Digest::of(&configuration).hex()),
            repo_tags: image.repo_tags.clone().filter(|_| origin == Origin::Given),
            layers: Some(order.iter().copied().map(archive::layer_name).collect()),
        };
        let mut blobs: BTreeMap<_, _> =
            members.files.into_values().map(|it| (it.artifact.digest, it)).collect();
        Ok(Self {
            id,
            declared: declared(&configuration)?,
            archive: pack_documents(&manifest, &configuration)?,
            layers: order.iter().filter_map(|digest| blobs.remove(digest)).collect(),
        })
    }

    pub fn has_layers(&self) -> bool {
        !self.layers.is_empty()
    }

    /// Its layers and its archive as one.
    pub fn join(&self) -> anyhow::Result<Packed> {
        let layers = self.layers.iter().map(|it| (it.artifact.digest, it.file.to_path_buf()));
        let parts = archive::parts(layers.collect(), self.archive.file.to_path_buf())?;
        artifact::store(|sink| {
            Ok(parts.iter().try_for_each(|part| match part {
                Part::Bytes(bytes) => sink.write_all(bytes),
                Part::File(file) => io::copy(&mut File::open(file)?, sink).map(drop),
            })?)
        })
    }

    pub fn make_whole(&mut self, archive: Packed) {
        (self.archive, self.layers) = (archive, Vec::new());
    }

    pub fn blobs(&self) -> impl Iterator<Item = &Packed> {
        self.layers.iter().chain([&self.archive])
    }

    pub fn shipped(&self) -> ShippedImage {
        ShippedImage {
            archive: self.archive.artifact,
            layers: self.layers.iter().map(|layer| layer.artifact).collect(),
            id: self.id,
            declared: self.declared.clone(),
        }
    }
}

fn pack_documents(manifest: &Manifest, configuration: &[u8]) -> anyhow::Result<Packed> {
    let listed = serde_json::to_vec(&[manifest])?;
    artifact::store(|sink| {
        let mut tar = tar::Builder::new(sink);
        for (name, bytes) in [(manifest.config.as_str(), configuration), (MANIFEST, &listed)] {
            let mut header = tar::Header::new_gnu();
            header.set_mtime(FIXED_TIME);
            header.set_mode(0o644);
            header.set_size(bytes.len() as u64);
            tar.append_data(&mut header, name, bytes)?;
        }
        Ok(tar.finish()?)
    })
}
