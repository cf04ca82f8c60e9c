//! The real Docker Engine, images built here `FROM scratch`, and a registry on loopback.

use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::environment::{repository, skip};
use crate::ports::Ports;
use crate::run::{Run, Running, Scratch};
use crate::wait::eventually;
use crate::workload::workload;

pub fn run(arguments: &[&str]) -> Run {
    let mut command = Command::new("docker");
    command.args(arguments).env("DOCKER_BUILDKIT", "0");
    Running::start(command).wait()
}

/// Says by name that the test is skipped, if not.
pub fn is_available() -> bool {
    let version = Command::new("docker").arg("version").output();
    let answers = version.is_ok_and(|output| output.status.success());
    if !answers {
        skip("Docker");
    }
    answers
}

/// Settings for `DOCKER_CONFIG`, with which `docker` has the BuildKit client that `make test` installs.
pub fn settings_with_buildx(scratch: &Scratch) -> Option<PathBuf> {
    let buildx = repository().join("target/buildx/bin/docker-buildx");
    if !buildx.exists() {
        skip("buildx");
        return None;
    }
    let plugins = serde_json::json!({ "cliPluginsExtraDirs": [buildx.parent()] });
    scratch.write("docker/config.json", plugins.to_string());
    Some(scratch.path("docker"))
}

/// Removes the images with this label when dropped, and so the classic builder's cache of them.
pub struct Labelled(pub String);

impl Drop for Labelled {
    fn drop(&mut self) {
        let found = run(&["images", "--quiet", "--filter", &format!("label=test={}", self.0)]);
        for id in found.stdout.lines() {
            run(&["image", "rm", "--force", id]);
        }
    }
}

pub fn has_image(name: &str) -> bool {
    run(&["image", "inspect", name]).code == Some(0)
}

/// A name that no other test has.
pub fn unique(stem: &str) -> String {
    format!("tidewall-test-{stem}-{:08x}", files::random::random_bits() as u32)
}

/// It is removed when dropped, with every name that it has got.
pub struct Image {
    pub name: String,
    pub id: String,
}

impl Image {
    pub fn named(name: String) -> Self {
        let id = run(&["image", "inspect", "--format", "{{.Id}}", &name]).ok().stdout;
        Self { name, id: id.trim().into() }
    }

    /// The workload and BusyBox, followed by `more` lines of a Dockerfile.
    pub fn of_workload(version: &str, more: &str) -> Self {
        let (context, name) = (tempfile::tempdir().unwrap(), unique("workload"));
        let copy = |from: &Path, to: &str| std::fs::copy(from, context.path().join(to)).unwrap();
        copy(workload(), "workload");
        copy(Path::new("/bin/busybox"), "busybox");
        std::os::unix::fs::symlink("busybox", context.path().join("sh")).unwrap();
        // The label comes first, so that no two tests share a layer that one of them removes.
        let recipe = format!(
            "FROM scratch\nLABEL test={name}\nCOPY . /bin/\nENV VERSION={version}\n\
             CMD [\"/bin/workload\"]\n{more}\n"
        );
        std::fs::write(context.path().join("Dockerfile"), recipe).unwrap();
        run(&["build", "--quiet", "--tag", &name, context.path().to_str().unwrap()]).ok();
        Self::named(name)
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        run(&["image", "rm", "--force", &self.id]);
    }
}

pub struct Registry {
    pub address: SocketAddr,
    process: Running,
    is_private: bool,
    _ports: Ports,
}

impl Registry {
    pub const LOGIN: &str = "ci:correct-horse";
    /// That login, as bcrypt.
    const HTPASSWD: &str = "ci:$2b$04$i7jqpff5UWdsNdfAxENajOhY7z15nERC7SOMwGMjfyJr5WSjK1V9W";

    pub fn public(scratch: &Scratch) -> Self {
        Self::start(scratch, false)
    }

    pub fn private(scratch: &Scratch) -> Self {
        Self::start(scratch, true)
    }

    fn start(scratch: &Scratch, is_private: bool) -> Self {
        let ports = Ports::claim();
        let address = SocketAddr::from(([127, 0, 0, 1], ports.first));
        let (root, users) = (scratch.path("registry"), scratch.write("htpasswd", Self::HTPASSWD));
        let auth = format!("auth: {{ htpasswd: {{ realm: test, path: {users:?} }} }}\n");
        let settings = format!(
            "version: 0.1\nstorage: {{ filesystem: {{ rootdirectory: {root:?} }} }}\n\
             http: {{ addr: \"{address}\" }}\n{}",
            if is_private { &auth } else { "" }
        );
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(scratch.write("registry.yml", settings));
        let process = Running::start(command);
        eventually("the registry listens", || {
            TcpStream::connect(address).map_err(|_| process.so_far())
        });
        Self { address, process, is_private, _ports: ports }
    }

    pub fn pid(&self) -> u64 {
        self.process.pid()
    }

    /// What Docker Hub would count as pulls.
    pub fn manifest_reads(&self) -> usize {
        self.process
            .so_far()
            .stdout
            .lines()
            .filter(|it| it.contains("\"GET ") && it.contains("/manifests/"))
            .count()
    }

    /// Takes it out of the local Docker, so that a node has to pull it. Returns its full name.
    pub fn publish(&self, image: &Image, name: &str) -> String {
        let (name, settings) = (format!("{}/{name}", self.address), tempfile::tempdir().unwrap());
        let as_user = |arguments: &[&str]| {
            run(&[&["--config", settings.path().to_str().unwrap()], arguments].concat()).ok()
        };
        if self.is_private {
            let (user, password) = Self::LOGIN.split_once(':').unwrap();
            as_user(&["login", "-u", user, "-p", password, &self.address.to_string()]);
        }
        run(&["tag", &image.name, &name]).ok();
        as_user(&["push", &name]);
        run(&["image", "rm", "--force", &image.id]).ok();
        name
    }
}
