//! The package that this program makes of itself. It is what scripts/build-deb makes, without the docs.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use clap_complete::Shell;
use flate2::Compression;
use flate2::write::GzEncoder;
use tar::{Builder, EntryType, Header};
use tempfile::NamedTempFile;

use super::{ARCHIVE_START, Package, Release};

/// Each with its place and its mode. Those under `DEBIAN/` are the package's own scripts.
const FILES: &[(&str, u32, &[u8])] = include!(concat!(env!("OUT_DIR"), "/package_files.rs"));
const CONTROL: &str = include_str!("../../packaging/control");
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "usr/share/bash-completion/completions/tidewall"),
    (Shell::Zsh, "usr/share/zsh/vendor-completions/_tidewall"),
    (Shell::Fish, "usr/share/fish/vendor_completions.d/tidewall.fish"),
];
/// It is this program also after its file has been replaced.
const PROGRAM: &str = "/proc/self/exe";
/// The names of the symbols that a program imports are near its start.
const HEAD_BYTES: u64 = 256 << 10;

struct Entry {
    place: String,
    mode: u32,
    bytes: Vec<u8>,
}

impl Package {
    pub fn of_this_program() -> anyhow::Result<Self> {
        let head = File::open(PROGRAM).and_then(|file| {
            let mut head = Vec::new();
            file.take(HEAD_BYTES).read_to_end(&mut head).map(|_| head)
        });
        let head = head.context("cannot read this program")?;
        let needed = head.split(|byte| *byte == 0).filter_map(|name| name.strip_prefix(b"GLIBC_"));
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        Ok(Self {
            version: env!("CARGO_PKG_VERSION").replace('-', "~"),
            architecture: architecture.into(),
            glibc: needed.filter_map(|it| Release::of(str::from_utf8(it).ok()?)).max(),
            file: None,
        })
    }

    /// Packs this program. Its manuals come from `definition`.
    pub fn make(&self, definition: clap::Command) -> anyhow::Result<NamedTempFile> {
        let mut entries = manuals(definition)?;
        entries.push(Entry {
            place: "usr/bin/tidewall".into(),
            mode: 0o755,
            bytes: fs::read(PROGRAM)?,
        });
        let mut scripts = Vec::new();
        for &(place, mode, bytes) in FILES {
            let script = place.strip_prefix("DEBIAN/");
            let entry = Entry { place: script.unwrap_or(place).into(), mode, bytes: bytes.into() };
            if script.is_some() { &mut scripts } else { &mut entries }.push(entry);
        }
        let size: usize = entries.iter().map(|it| it.bytes.len().div_ceil(1024)).sum();
        let glibc = self.glibc.map(|it| format!(" (>= {it})")).unwrap_or_default();
        let control = (CONTROL.replace("@VERSION@", &self.version))
            .replace("@ARCHITECTURE@", &self.architecture)
            .replace("@SIZE@", &size.to_string())
            .replace("@LIBRARIES@", &format!("libc6{glibc}, libgcc-s1"));
        // dpkg works out the files' checksums itself, as it unpacks them.
        scripts.push(Entry { place: "control".into(), mode: 0o644, bytes: control.into() });

        let mut package = NamedTempFile::new()?;
        package.write_all(ARCHIVE_START)?;
        add_member(&mut package, "debian-binary", 4, &b"2.0\n"[..])?;
        for (name, entries) in [("control.tar.gz", scripts), ("data.tar.gz", entries)] {
            let packed = pack(&entries)?;
            add_member(&mut package, name, packed.metadata()?.len(), packed)?;
        }
        Ok(package)
    }
}

fn manuals(mut definition: clap::Command) -> anyhow::Result<Vec<Entry>> {
    let (pages, mut entries) = (tempfile::tempdir()?, Vec::new());
    clap_mangen::generate_to(definition.clone(), &pages)?;
    for page in fs::read_dir(&pages)? {
        let (page, mut packed) = (page?, GzEncoder::new(Vec::new(), Compression::default()));
        packed.write_all(&fs::read(page.path())?)?;
        let place = format!("usr/share/man/man1/{}.gz", page.file_name().display());
        entries.push(Entry { place, mode: 0o644, bytes: packed.finish()? });
    }
    for (shell, place) in COMPLETIONS {
        let mut bytes = Vec::new();
        clap_complete::generate(shell, &mut definition, "tidewall", &mut bytes);
        entries.push(Entry { place: place.into(), mode: 0o644, bytes });
    }
    Ok(entries)
}

/// A compressed tar file, with each folder before what is in it, as dpkg needs.
fn pack(entries: &[Entry]) -> anyhow::Result<File> {
    let mut packed = tempfile::tempfile()?;
    let gzip =
        Command::new("gzip").arg("-1").stdin(Stdio::piped()).stdout(packed.try_clone()?).spawn();
    let mut gzip = gzip.context("cannot run gzip")?;
    let mut archive = Builder::new(gzip.stdin.take().expect("it is piped"));
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let mut add = |kind, place: &Path, mode, bytes: &[u8]| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(now);
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, place, bytes)
    };
    let folders = entries.iter().flat_map(|it| Path::new(&it.place).ancestors().skip(1));
    for folder in BTreeSet::from_iter(folders.filter(|it| !it.as_os_str().is_empty())) {
        add(EntryType::Directory, folder, 0o755, &[])?;
    }
    for Entry { place, mode, bytes } in entries {
        add(EntryType::Regular, place.as_ref(), *mode, bytes)?;
    }
    drop(archive.into_inner()?);
    ensure!(gzip.wait()?.success(), "gzip has failed");
    packed.rewind()?;
    Ok(packed)
}

fn add_member(
    to: &mut impl Write,
    name: &str,
    size: u64,
    mut content: impl Read,
) -> std::io::Result<()> {
    writeln!(to, "{name:<16}{:<12}{:<6}{:<6}{:<8}{size:<10}`", 0, 0, 0, 100_644)?;
    std::io::copy(&mut content, to)?;
    to.write_all(&b"\n"[..(size % 2) as usize])
}
