//! Puts a shipped image together again: its layers, each as an entry, and then its own archive.

use std::io;
use std::path::PathBuf;

use shared::base::digest::Digest;

const BLOCK: u64 = 512;

/// What the archive's manifest calls it.
pub fn layer_name(digest: Digest) -> String {
    format!("{}.tar", digest.hex())
}

pub enum Part {
    Bytes(Vec<u8>),
    File(PathBuf),
}

/// One after the other, they are what `docker load` reads.
pub fn parts(layers: Vec<(Digest, PathBuf)>, archive: PathBuf) -> io::Result<Vec<Part>> {
    let mut parts = Vec::new();
    for (digest, file) in layers {
        let (size, mut header) = (file.metadata()?.len(), tar::Header::new_gnu());
        header.set_path(layer_name(digest))?;
        header.set_entry_type(tar::EntryType::Regular);
        header.set_mode(0o644);
        header.set_size(size);
        header.set_cksum();
        let padding = vec![0; (size.next_multiple_of(BLOCK) - size) as usize];
        parts.extend([
            Part::Bytes(header.as_bytes().into()),
            Part::File(file),
            Part::Bytes(padding),
        ]);
    }
    parts.push(Part::File(archive));
    Ok(parts)
}
