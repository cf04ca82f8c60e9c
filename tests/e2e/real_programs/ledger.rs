//! Django, PostgreSQL and Redis, each in a container.

use std::collections::BTreeSet;
use std::process::Command;

use kit::docker::{self, Image};
use kit::{Running, Tally, repository};

pub const PASSWORD: &str = "only-for-a-test";

pub struct Ledger {
    name: String,
    _images: [Image; 4],
}

impl Ledger {
    pub fn build() -> Option<Self> {
        if !docker::is_available() {
            return None;
        }
        let name = docker::unique("django");
        for script in ["examples/stack/build-images", "tests/e2e/real_programs/build-ledger-image"]
        {
            let mut build = Command::new(repository().join(script));
            build.arg(&name);
            Running::start(build).wait().ok();
        }
        let image = |part| Image::named(format!("{name}-{part}"));
        Some(Self { _images: ["ledger", "app", "postgres", "redis"].map(image), name })
    }

    /// `db` is more keys for PostgreSQL. The limits are long because the machine may be slow.
    pub fn file(&self, work_mem: &str, db: &str) -> String {
        let name = &self.name;
        format!(
            r#"
[service.db]
image.local = "{name}-postgres"
command = ["start-postgres", "-c", "work_mem={work_mem}"]
env.POSTGRES_PASSWORD = "{PASSWORD}"
volumes.data = "/var/lib/postgresql/data"
health.command = ["pg_isready", "--host", "127.0.0.1"]
queue = "80s"
max_freeze = "20s"
{db}

[service.redis]
image.local = "{name}-redis"
command = ["redis-server", "--protected-mode", "no"]
volumes.data = "/data"
queue = "80s"
max_freeze = "20s"

[service.web]
image.local = "{name}-ledger"
command = ["--bind", "0.0.0.0:8000", "--threads", "4", "ledger"]
port = 8000
env.DB_PASSWORD = "{PASSWORD}"
route = "web.test"
health = "/healthz"
replicas = 2
uses = ["db", "redis"]
restart_with = ["db"]
queue = "80s"
"#
        )
    }
}

pub fn rows(listing: &str) -> BTreeSet<u64> {
    listing.lines().map(|it| it.parse().unwrap()).collect()
}

pub fn acknowledged(tally: &Tally) -> BTreeSet<u64> {
    tally.versions.keys().map(|it| it.parse().unwrap()).collect()
}
