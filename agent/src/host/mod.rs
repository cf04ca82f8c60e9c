//! The host beneath the agent: what else it runs, and rebooting it.

mod programs;
mod reboot;

use std::path::PathBuf;
use std::time::Duration;

pub use reboot::{RebootMethod, Reboots, last_reboot};

use crate::Settings;
use crate::reports::Reporter;

const FILE_INTERVAL: Duration = Duration::from_secs(1);
/// Reading every process's name costs more than looking for one file.
const LOOKS_PER_SCAN: u32 = 30;

/// Keeps the report's facts about the host current.
pub struct Lookout {
    reboot_required_file: PathBuf,
    shares_host: bool,
    reporter: Reporter,
}

impl Lookout {
    /// Takes the first look, so that no report goes out without it.
    pub fn new(settings: &Settings, reporter: Reporter) -> Self {
        let lookout = Self {
            reboot_required_file: settings.reboot_required_file.clone(),
            shares_host: settings.shares_host,
            reporter,
        };
        lookout.look(true);
        lookout
    }

    fn look(&self, scans: bool) {
        let programs = (scans && !self.shares_host).then(|| programs::vital("/proc".as_ref()));
        self.reporter.edit_host(|host| {
            host.reboot_required = self.reboot_required_file.exists();
            programs.into_iter().for_each(|programs| host.vital_programs = programs);
        });
    }

    pub async fn keep_watch(self) {
        for count in (1..=LOOKS_PER_SCAN).cycle() {
            tokio::time::sleep(FILE_INTERVAL).await;
            self.look(count == LOOKS_PER_SCAN);
        }
    }
}
