//! Tidewall's Debian package: one that the user has built, or one made of this program.

mod own;

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail, ensure};
use serde::Serialize;
use shared::base::text::quoted;

const MAX_CONTROL_BYTES: u64 = 16 << 20;
const ARCHIVE_START: &[u8; 8] = b"!<arch>\n";

/// The first two numbers of a version, such as 2.36 of `1:2.36-9+deb12u1`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32, pub u32);

impl Release {
    pub fn of(version: &str) -> Option<Self> {
        let mut parts = version.rsplit(':').next()?.split('.').map(|part| {
            part.split(|c: char| !c.is_ascii_digit()).next().and_then(|it| it.parse().ok())
        });
        Some(Self(parts.next()??, parts.next().flatten().unwrap_or(0)))
    }
}

impl std::fmt::Display for Release {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Package {
    pub version: String,
    pub architecture: String,
    /// The oldest that it runs with.
    #[serde(skip)]
    pub glibc: Option<Release>,
    /// `None` for this program itself.
    #[serde(skip)]
    pub file: Option<PathBuf>,
}

impl Package {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || Self::described_by(&control_of(path)?, path);
        read().with_context(|| format!("cannot use the package {}", path.display()))
    }

    fn described_by(control: &str, path: &Path) -> anyhow::Result<Self> {
        let field = |name: &str| {
            let value = control.lines().find_map(|it| it.strip_prefix(name)?.strip_prefix(": "));
            value.with_context(|| format!("it has no field {name}"))
        };
        let name = field("Package")?;
        ensure!(name == "tidewall", "it is {}, not tidewall", quoted(name));
        Ok(Self {
            version: field("Version")?.into(),
            architecture: field("Architecture")?.into(),
            glibc: field("Depends")?
                .split_once("libc6 (>= ")
                .and_then(|(_, rest)| Release::of(rest.split(')').next()?)),
            file: Some(path.into()),
        })
    }
}

/// A package is an `ar` archive, whose second member is a compressed tar file with `control`.
fn control_of(path: &Path) -> anyhow::Result<String> {
    let mut file = File::open(path)?;
    let mut start = [0; 8];
    ensure!(file.read_exact(&mut start).is_ok() && start == *ARCHIVE_START, "it is no .deb file");
    let (_, size) = next_member(&mut file)?;
    file.seek(SeekFrom::Current((size + size % 2).try_into()?))?;
    let (name, size) = next_member(&mut file)?;
    ensure!(size <= MAX_CONTROL_BYTES, "it is damaged");

    let mut packed = tempfile::tempfile()?;
    std::io::copy(&mut file.take(size), &mut packed)?;
    packed.rewind()?;
    let unpacker = match name.trim_end_matches(['/', ' ']) {
        "control.tar" => &["cat"][..],
        "control.tar.gz" => &["gzip", "-d"],
        "control.tar.xz" => &["xz", "-d"],
        "control.tar.zst" => &["zstd", "-d"],
        _ => bail!("it is damaged"),
    };
    // Debian has dpkg-deb where it has no xz, and other systems the other way round.
    let unpacked =
        (Command::new("dpkg-deb").arg("--ctrl-tarfile").arg(std::path::absolute(path)?).output())
            .or_else(|_| Command::new(unpacker[0]).args(&unpacker[1..]).stdin(packed).output())
            .with_context(|| format!("cannot run {}", unpacker[0]))?;
    ensure!(unpacked.status.success(), "it is damaged");
    for entry in tar::Archive::new(&unpacked.stdout[..]).entries()? {
        let entry = entry?;
        if entry.path()?.ends_with("control") {
            return Ok(std::io::read_to_string(entry)?);
        }
    }
    bail!("it has no control file")
}

/// Its name and its size.
fn next_member(file: &mut File) -> anyhow::Result<(String, u64)> {
    let mut header = [0; 60];
    file.read_exact(&mut header).context("it is cut short")?;
    let size = String::from_utf8_lossy(&header[48..58]).trim().parse().ok();
    Ok((String::from_utf8_lossy(&header[..16]).into_owned(), size.context("it is damaged")?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_is_read_from_any_version() {
        for (version, expected) in [
            ("2.6.12-1+deb12u1", Some(Release(2, 6))),
            ("1:2.10~rc1", Some(Release(2, 10))),
            ("252", Some(Release(252, 0))),
            ("(none)", None),
            ("", None),
        ] {
            assert_eq!(Release::of(version), expected, "{version}");
        }
    }

    #[test]
    fn what_is_not_our_package_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let damaged = [&ARCHIVE_START[..], &[b'x'; 200]].concat();
        for (bytes, cause) in
            [(&b"text"[..], "no .deb file"), (ARCHIVE_START, "cut short"), (&damaged, "damaged")]
        {
            std::fs::write(&file, bytes).unwrap();
            let error = format!("{:#}", Package::read(file.path()).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
        let other = Package::described_by("Package: nginx\n", file.path());
        assert!(other.unwrap_err().to_string().contains("not tidewall"));
    }
}
