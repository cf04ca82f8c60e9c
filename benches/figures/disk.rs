//! A file system of its own for a folder, in a sparse image on a loop device.

use std::path::{Path, PathBuf};
use std::process::Command;

/// It is unmounted when it is dropped, which also frees the loop device and the image.
pub struct Disk(PathBuf);

fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

pub fn free_gibibytes(dir: &Path) -> u64 {
    let disk = nix::sys::statvfs::statvfs(dir).unwrap();
    (disk.blocks_available() * disk.fragment_size()) >> 30
}

impl Disk {
    /// The folder keeps what it holds. Nothing may use it meanwhile.
    pub fn mount_over(folder: &Path, kind: &str, gibibytes: u64) -> Self {
        // Its name goes at the end of this function, and the loop device holds it from then on.
        let image = tempfile::NamedTempFile::new_in(folder.parent().unwrap()).unwrap();
        image.as_file().set_len(gibibytes << 30).unwrap();
        run(Command::new(format!("mkfs.{kind}")).arg("-q").arg(image.path()));
        let aside = tempfile::tempdir().unwrap();
        let content = aside.path().join("content");
        std::fs::rename(folder, &content).unwrap();
        std::fs::create_dir(folder).unwrap();
        // With `discard`, what is deleted gives its room back to the machine.
        run(Command::new("mount").args(["-o", "loop,discard"]).arg(image.path()).arg(folder));
        let disk = Self(folder.to_owned());
        run(Command::new("cp")
            .args(["--archive", "--no-target-directory"])
            .arg(content)
            .arg(folder));
        disk
    }

    /// So that no measurement pays for earlier writes.
    pub fn flush(&self) {
        run(Command::new("sync").arg("--file-system").arg(&self.0));
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        // Lazily, in case a process is still on its way out.
        let status = Command::new("umount").arg("--lazy").arg(&self.0).status();
        if !status.is_ok_and(|it| it.success()) {
            eprintln!("{} is still mounted", self.0.display());
        }
    }
}
