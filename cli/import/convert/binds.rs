//! What a bind mount is for. Compose does not say whether a folder holds code, settings or data.

use std::path::{Path, PathBuf};

use super::image::Image;
use super::scan;
use crate::import::load::forms::VolumeMount;

/// These belong to the host that a replica runs on, whichever that is.
#[rustfmt::skip]
const SYSTEM_PATHS: [&str; 18] = [
    "/dev", "/proc", "/sys", "/run", "/var/run", "/tmp", "/lib", "/usr/src", "/usr/bin", "/usr/lib", "/boot",
    "/var/log", "/var/lib/docker", "/etc/localtime", "/etc/timezone", "/etc/machine-id", "/etc/ssl", "/etc/hosts",
];
/// In a path, each is a sign of data.
#[rustfmt::skip]
const DATA_WORDS: [&str; 22] = [
    "data", "db", "database", "pgdata", "appdata", "storage", "uploads", "upload", "media", "files", "logs", "log",
    "backup", "backups", "downloads", "library", "content", "state", "cache", "letsencrypt", "workspace", "sessions",
];
#[rustfmt::skip]
const DATA_FILES: [&str; 12] = [
    "pg_version", "ibdata1", "wiredtiger", "acme.json", ".db", ".sqlite", ".sqlite3", ".rdb", ".aof", ".mdb", ".ibd", ".wal",
];
/// Where a program looks for code and settings.
const PROGRAM_PATHS: [&str; 5] = ["/etc", "/usr/share", "/usr/local", "/usr/src", "/var/www"];
#[rustfmt::skip]
const PROGRAM_FILES: [&str; 26] = [
    "conf", "config", "cfg", "cnf", "ini", "toml", "yml", "yaml", "xml", "properties", "template", "sql", "sh",
    "html", "css", "js", "jsx", "ts", "tsx", "vue", "py", "php", "rb", "go", "rs", "java",
];

/// What is written there is no data.
const CHANNEL_PATHS: [&str; 6] = ["/dev", "/proc", "/sys", "/run", "/var/run", "/tmp/.X11-unix"];
/// A folder that is named after a site ends in one of these.
#[rustfmt::skip]
const DOMAIN_ENDS: [&str; 26] = [
    "com", "org", "net", "edu", "gov", "info", "biz", "io", "co", "dev", "app", "me", "eu", "de",
    "fr", "uk", "nl", "ch", "ru", "cn", "jp", "br", "au", "ca", "us", "xyz",
];

pub enum Purpose {
    /// A socket, a device or a folder of whichever host it runs on.
    OfHost,
    /// A folder that one host has, and that the service writes.
    HostData,
    Data,
    /// Code or settings, to ship.
    Shipped,
    /// The build copies it to the same place.
    InImage,
    /// With the reason.
    Lost(&'static str),
}

pub struct Bind {
    pub path: PathBuf,
    pub purpose: Purpose,
}

/// The first file in it that shows that a program keeps data there.
pub fn data_file(top: &Path) -> Option<PathBuf> {
    scan::files(top, &[]).into_iter().find_map(|file| match file {
        // A server's own user has made it private.
        None => Some(top.to_owned()).filter(|top| top.exists()),
        Some(file) => {
            let name = file.file_name()?.to_string_lossy().to_lowercase();
            DATA_FILES.iter().any(|end| name.ends_with(end)).then_some(file)
        }
    })
}

fn has_data_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.split(['-', '_', '.']).any(|word| DATA_WORDS.contains(&word))
}

fn has_program_files(top: &Path) -> bool {
    let is_telling = |file: &PathBuf| {
        file.extension().is_some_and(|it| PROGRAM_FILES.iter().any(|end| it == *end))
    };
    scan::files(top, &[]).iter().flatten().any(is_telling)
}

impl Bind {
    pub fn of(written: &str, mount: &VolumeMount, image: &Image) -> Self {
        let path = mount.from.resolve(written);
        if written.starts_with('~') {
            let is_data = !mount.is_read_only && !written.contains('.');
            let lost = Purpose::Lost("nodes do not have your home folder");
            return Self {
                path: written.into(),
                purpose: if is_data { Purpose::Data } else { lost },
            };
        }
        let purpose = if mount.from.position.source.owns(written) {
            of_project(&path, mount, image)
        } else {
            of_host(&path, mount, image)
        };
        Self { path, purpose }
    }
}

/// By its name alone, so that the result is the same on every machine.
pub fn looks_like_file(path: &Path) -> bool {
    let end = path.extension().unwrap_or_default().to_string_lossy();
    end != "d" && end.starts_with(char::is_alphabetic) && !DOMAIN_ENDS.contains(&&*end)
}

pub fn is_socket_or_device(path: &Path) -> bool {
    CHANNEL_PATHS.iter().any(|it| path.starts_with(it))
        || path.extension().is_some_and(|end| end == "sock" || end == "socket")
}

pub fn is_system(path: &Path) -> bool {
    path.parent().is_none() || SYSTEM_PATHS.iter().any(|it| path.starts_with(it))
}

fn of_host(path: &Path, mount: &VolumeMount, image: &Image) -> Purpose {
    let at = Path::new(&mount.target);
    let is_file = looks_like_file(path) && looks_like_file(at);
    let is_docker_volume =
        path.parent().is_some_and(|it| it.starts_with("/var/lib/docker/volumes"));
    let is_for_data =
        image.volumes.contains(&mount.target) || (at.starts_with("/var/lib") && !is_system(at));
    let is_data = !is_system(path)
        || is_docker_volume
        || (is_for_data && path.parent().is_some_and(is_system) && at != path);
    if is_data && !mount.is_read_only && !is_file && !is_socket_or_device(path) {
        Purpose::HostData
    } else {
        Purpose::OfHost
    }
}

/// In doubt it is data: a volume that starts empty is noticed at once, and lost writes are not.
fn of_project(path: &Path, mount: &VolumeMount, image: &Image) -> Purpose {
    let (at, is_read_only) = (Path::new(&mount.target), mount.is_read_only);
    let is_source = image.build().is_some_and(|it| it.context.starts_with(path))
        || mount.from.position.source.folders().any(|it| it == path);
    let is_empty = path.read_dir().map_or(!path.exists(), |mut entries| entries.next().is_none());
    let is_kept_by_image = image.volumes.iter().any(|volume| at.starts_with(volume));
    let is_data = || {
        let is_for_programs =
            PROGRAM_PATHS.iter().any(|it| at.starts_with(it)) || mount.target.ends_with(".d");
        let is_for_data =
            is_kept_by_image || at.starts_with("/var/lib") || at == "/config" || has_data_name(at);
        let is_addition =
            is_kept_by_image && !image.volumes.contains(&mount.target) && !has_data_name(at);
        match data_file(path) {
            Some(_) => true,
            None if is_addition || mount.target.ends_with(".d") => !has_program_files(path),
            None => {
                is_for_data
                    || !(is_for_programs
                        || image.has_copy(path, &mount.target)
                        || has_program_files(path))
            }
        }
    };
    match () {
        () if !path.exists() && looks_like_file(at) => Purpose::Lost("there is no such file"),
        () if is_empty && (is_read_only || mount.target.starts_with("/docker-entrypoint")) => {
            Purpose::Lost("it is missing or empty")
        }
        () if is_empty => Purpose::Data,
        () if path.is_dir() && !is_read_only && !is_source && is_data() => Purpose::Data,
        () if image.has_copy(path, &mount.target) => Purpose::InImage,
        () if path.is_dir() || path.is_file() => Purpose::Shipped,
        () => Purpose::Lost("it is neither a file nor a folder"),
    }
}
