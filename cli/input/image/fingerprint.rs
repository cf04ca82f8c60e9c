//! A digest of a built image that leaves out when, and by which builder, it was made. So a build
//! without Docker's cache, as in CI, is no change unless it gives other files.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use anyhow::Context;
use serde_json::{Value, json};
use shared::base::digest::{Digest, Hasher};

use crate::input::artifact::Packed;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// The classic builder notes its own containers in the first two.
const INCIDENTAL_SETTINGS: [&str; 3] = ["Image", "Hostname", "ArgsEscaped"];
/// Those that the header's own fields, or a time, would repeat.
const INCIDENTAL_RECORDS: [&str; 6] = ["mtime", "atime", "ctime", "path", "linkpath", "size"];

pub fn of_image(configuration: &[u8], layers: &[&Packed]) -> anyhow::Result<Digest> {
    let all: Value =
        serde_json::from_slice(configuration).context("its configuration cannot be read")?;
    let mut settings = all["config"].as_object().cloned().unwrap_or_default();
    settings.retain(|key, value| {
        let is_unset = value.is_null() || *value == false || *value == "";
        let is_unset = is_unset || (key == "WorkingDir" && *value == "/");
        !is_unset && !INCIDENTAL_SETTINGS.contains(&key.as_str())
    });
    // One in a form that is not read here counts byte for byte.
    let layers: Vec<_> =
        layers.iter().map(|it| of_layer(it).unwrap_or(it.artifact.digest)).collect();
    Ok(Digest::of_json(&json!([all["os"], all["architecture"], settings, layers])))
}

fn of_layer(layer: &Packed) -> io::Result<Digest> {
    let mut file = BufReader::with_capacity(128 << 10, File::open(&layer.file)?);
    if file.fill_buf()?.starts_with(&GZIP_MAGIC) {
        of_entries(flate2::bufread::MultiGzDecoder::new(file))
    } else {
        of_entries(file)
    }
}

fn of_entries(layer: impl Read) -> io::Result<Digest> {
    let mut hasher = Hasher::default();
    for entry in tar::Archive::new(layer).entries()? {
        let mut entry = entry?;
        let mut records = Vec::new();
        for record in entry.pax_extensions()?.into_iter().flatten() {
            let record = record?;
            if !record.key().is_ok_and(|key| INCIDENTAL_RECORDS.contains(&key)) {
                records.push((record.key_bytes().to_vec(), record.value_bytes().to_vec()));
            }
        }
        let header = entry.header();
        let device = [header.device_major(), header.device_minor()].map(|it| it.ok().flatten());
        let facts = (
            (entry.path_bytes(), entry.link_name_bytes(), header.entry_type().as_byte()),
            (header.mode()? & 0o7777, header.uid()?, header.gid()?),
            (device.map(Option::unwrap_or_default), entry.size(), records),
        );
        hasher.update(serde_json::to_vec(&facts)?);
        io::copy(&mut entry, &mut hasher)?;
    }
    Ok(hasher.finish())
}

#[cfg(test)]
mod tests {
    use super::of_entries;

    #[test]
    fn all_of_a_file_counts_but_its_time() {
        let digest = |name: &str, text: &str, mode, uid, time| {
            let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
            header.set_size(text.len() as u64);
            header.set_mode(mode);
            header.set_uid(uid);
            header.set_gid(0);
            header.set_mtime(time);
            tar.append_data(&mut header, name, text.as_bytes()).unwrap();
            of_entries(&tar.into_inner().unwrap()[..]).unwrap()
        };
        let first = digest("app", "one", 0o644, 0, 1);
        assert_eq!(digest("app", "one", 0o644, 0, 2), first);
        for other in [
            digest("bpp", "one", 0o644, 0, 1),
            digest("app", "two", 0o644, 0, 1),
            digest("app", "one", 0o755, 0, 1),
            digest("app", "one", 0o644, 7, 1),
        ] {
            assert_ne!(other, first);
        }
    }
}
