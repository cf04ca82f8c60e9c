//! A container's own copies of the folders and files that were shipped for it.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use files::disk;
use serde_json::Value;
use shared::base::digest::Digest;
use shared::spec::secret::{FileKind, ShippedFile};
use shared::spec::volume::MountPath;
use shared::wire::replica::WantedReplica;

use crate::keeper;
use crate::storage::artifacts::{Artifacts, unpack};

/// Holds the boot in which they were unpacked. They are not synced, so after a reboot they are
/// unpacked again.
const UNPACKED_FILE: &str = "unpacked";

/// It keeps the host's users out.
fn folder(dir: &Path) -> PathBuf {
    dir.join("shipped")
}

fn copy_folder(dir: &Path, at: &MountPath) -> PathBuf {
    folder(dir).join(Digest::of(at.as_str()).hex())
}

/// What is mounted `at` that path.
pub fn source(dir: &Path, at: &MountPath, file: &ShippedFile) -> PathBuf {
    match file.kind {
        FileKind::Folder => copy_folder(dir, at),
        FileKind::File => copy_folder(dir, at).join(ShippedFile::ENTRY),
    }
}

fn of(replica: &WantedReplica) -> impl Iterator<Item = (&MountPath, &ShippedFile)> {
    replica.files.iter().filter_map(|(at, content)| Some((at, content.shipped()?)))
}

/// Once for each replica, so that what it has written outlasts a restart. This blocks.
pub fn prepare(
    dir: &Path,
    replica: &WantedReplica,
    artifacts: &Artifacts,
    user: &str,
) -> anyhow::Result<()> {
    let (marker, boot) = (folder(dir).join(UNPACKED_FILE), keeper::boot_id());
    if of(replica).next().is_none() || fs::read_to_string(&marker).is_ok_and(|it| it == boot) {
        return Ok(());
    }
    disk::remove_tree(&folder(dir))?;
    disk::create_private_dir(&folder(dir))?;
    for (at, file) in of(replica) {
        let copy = || {
            let copy = copy_folder(dir, at);
            disk::ensure_room(dir, file.archive.size)?;
            make_folder(&copy)?;
            unpack(artifacts.open_verified(file.archive.digest)?, &copy)?;
            // Docker would follow a link, to anywhere on the host.
            let found = fs::symlink_metadata(source(dir, at, file))?;
            ensure!(
                found.is_file() == (file.kind == FileKind::File) && !found.is_symlink(),
                "it is not a plain file"
            );
            if file.writable { open_to(user, &copy) } else { Ok(()) }
        };
        copy().with_context(|| format!("cannot unpack the file {at}"))?;
    }
    fs::write(&marker, boot).with_context(|| format!("cannot write {}", marker.display()))
}

/// Whatever the agent's umask.
fn make_folder(path: &Path) -> std::io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

/// A file is opened to all only as a last resort, since programs such as MySQL ignore one that is.
fn open_to(user: &str, copy: &Path) -> anyhow::Result<()> {
    let (uid, gid) = super::numeric_ids(user);
    let is_root = matches!(user.split(':').next(), Some("" | "0" | "root"));
    for entry in walkdir::WalkDir::new(copy) {
        let entry = entry?;
        let is_given = !is_root && uid.is_some() && lchown(entry.path(), uid, gid).is_ok();
        // A program that starts as root may go on as any user, who can then add and replace files.
        let needs_mode = !is_given && (entry.file_type().is_dir() || !is_root);
        if needs_mode && !entry.path_is_symlink() {
            let mode = entry.metadata()?.permissions().mode();
            fs::set_permissions(entry.path(), Permissions::from_mode(mode | 0o222))?;
        }
    }
    Ok(())
}

/// Docker cannot make a mount point within a read-only folder. `request` is what creates the
/// container, so that every kind of mount is seen.
pub fn make_mount_points(
    dir: &Path,
    replica: &WantedReplica,
    image: &Value,
    request: &Value,
) -> anyhow::Result<()> {
    let host = &request["HostConfig"];
    let mounts = host["Mounts"].as_array().into_iter().flatten().filter_map(|mount| {
        let source = mount["Source"].as_str().filter(|_| mount["Type"] == "bind");
        let is_file = source.is_some_and(|it| fs::metadata(it).is_ok_and(|it| !it.is_dir()));
        Some((mount["Target"].as_str()?, if is_file { FileKind::File } else { FileKind::Folder }))
    });
    let others = [&host["Tmpfs"], &image["Config"]["Volumes"]].into_iter();
    let others = others.filter_map(Value::as_object).flat_map(|paths| paths.keys());
    for (inner, kind) in mounts.chain(others.map(|at| (at.as_str(), FileKind::Folder))) {
        let Ok(inner) = format!("/{inner}").parse::<MountPath>() else { continue };
        for (at, _) in of(replica).filter(|(_, it)| it.kind == FileKind::Folder && !it.writable) {
            if let Ok(within) = Path::new(inner.as_str()).strip_prefix(at.as_str()) {
                make_mount_point(copy_folder(dir, at), within, kind)
                    .with_context(|| format!("cannot make room for {inner} in {at}"))?;
            }
        }
    }
    Ok(())
}

/// No link is followed: where one leads is for Docker to say, within the container.
fn make_mount_point(mut path: PathBuf, within: &Path, kind: FileKind) -> std::io::Result<()> {
    let mut parts = within.iter().peekable();
    while let Some(part) = parts.next() {
        path.push(part);
        match fs::symlink_metadata(&path) {
            Ok(found) if found.is_dir() => {}
            Ok(_) => break,
            Err(_) if kind == FileKind::File && parts.peek().is_none() => {
                File::create_new(&path)?;
            }
            Err(_) => make_folder(&path)?,
        }
    }
    Ok(())
}
