//! What /proc says of a process.

use std::fs;
use std::time::Duration;

fn mebibytes(pid: u64, file: &str, field: &str) -> f64 {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
}

pub fn resident(pid: u64) -> f64 {
    mebibytes(pid, "smaps_rollup", "Rss:")
}

pub fn proportional(pid: u64) -> f64 {
    mebibytes(pid, "smaps_rollup", "Pss:")
}

pub fn peak_resident(pid: u64) -> f64 {
    mebibytes(pid, "status", "VmHWM:")
}

fn threads(pid: u64) -> impl Iterator<Item = std::path::PathBuf> {
    fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten().map(|it| it.path())
}

/// Of the threads that it has now.
pub fn cpu_time(pid: u64) -> Duration {
    let of = |thread: std::path::PathBuf| {
        fs::read_to_string(thread.join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
    };
    Duration::from_nanos(threads(pid).filter_map(of).sum())
}

pub fn children(pid: u64) -> Vec<u64> {
    let lists = threads(pid).filter_map(|thread| fs::read_to_string(thread.join("children")).ok());
    lists.collect::<String>().split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

/// Those that run the same program as it does.
pub fn helpers(pid: u64) -> Vec<u64> {
    let program = |pid| fs::read_link(format!("/proc/{pid}/exe")).ok();
    let mut found = children(pid);
    found.retain(|child| program(*child) == program(pid));
    found
}
