//! Programs whose host must never be deleted.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use shared::wire::node::COORDINATOR_PROGRAM;

/// `processes` is laid out as /proc is.
pub fn vital(processes: &Path) -> BTreeSet<String> {
    let is_process = |entry: &fs::DirEntry| {
        entry.file_name().to_string_lossy().bytes().all(|b| b.is_ascii_digit())
    };
    let folders = fs::read_dir(processes).into_iter().flatten().flatten().filter(is_process);
    let identify =
        |folder: fs::DirEntry| match fs::read(folder.path().join("comm")).ok()?.trim_ascii() {
            b"etcd" => Some("etcd"),
            b"tidewall" => {
                let line = fs::read(folder.path().join("cmdline")).ok()?;
                let command =
                    line.split(|byte| *byte == 0).skip(1).find(|word| !word.starts_with(b"-"))?;
                (command == b"coordinator").then_some(COORDINATOR_PROGRAM)
            }
            _ => None,
        };
    folders.filter_map(identify).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_knows_etcd_and_a_coordinator_from_their_look_alikes() {
        for (name, line, expected) in [
            ("etcd", "/usr/bin/etcd\0", Some("etcd")),
            ("etcdctl", "etcdctl\0", None),
            ("tidewall", "/usr/bin/tidewall\0--json\0coordinator\0", Some("a coordinator")),
            ("tidewall", "tidewall\0agent\0--coordinator\0coordinator\0", None),
        ] {
            let dir = tempfile::tempdir().unwrap();
            fs::create_dir(dir.path().join("7")).unwrap();
            fs::write(dir.path().join("7/comm"), format!("{name}\n")).unwrap();
            fs::write(dir.path().join("7/cmdline"), line).unwrap();
            assert_eq!(vital(dir.path()).first().map(String::as_str), expected, "{line:?}");
        }
    }
}
