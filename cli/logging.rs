//! The daemons' log, on standard error.

use std::io::{self, IsTerminal, Write};

use tracing::{Level, Metadata};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::{self, MakeWriter};
use tracing_subscriber::prelude::*;

pub fn start() {
    let level = std::env::var("TIDEWALL_LOG").ok().and_then(|level| level.parse().ok());
    let ours = Targets::new()
        .with_target("tidewall", level.unwrap_or(Level::INFO))
        .with_default(Level::WARN);
    let registry = tracing_subscriber::registry().with(ours);
    let lines = fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    // The journal and `dev` stamp lines themselves.
    if stderr_is_the_journal() {
        registry.with(lines.without_time().with_level(false).with_writer(Journal(6))).init();
    } else if io::stderr().is_terminal() {
        registry.with(lines).init();
    } else {
        registry.with(lines.without_time()).init();
    }
}

/// The variable alone proves nothing, since it is inherited past a redirection.
fn stderr_is_the_journal() -> bool {
    let own = nix::sys::stat::fstat(io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    own.is_ok_and(|own| std::env::var("JOURNAL_STREAM") == Ok(own))
}

/// Marks each line with its syslog level. It is given one whole event at a time.
struct Journal(u8);

impl MakeWriter<'_> for Journal {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self(self.0)
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Self {
        Self(match *event.level() {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => 6,
            _ => 7,
        })
    }
}

impl Write for Journal {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let mark = format!("<{}>", self.0);
        let lines = event.split_inclusive(|byte| *byte == b'\n');
        let marked: Vec<_> = lines.flat_map(|line| [mark.as_bytes(), line]).collect();
        io::stderr().write_all(&marked.concat()).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
