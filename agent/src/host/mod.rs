//! The host beneath the agent: what else it runs, and rebooting it.

mod programs;
mod reboot;

use std::path::PathBuf;
use std::time::Duration;

pub use reboot::{Obeyed, RebootMethod, Reboots, last_reboot};

use crate::Settings;
use crate::reports::Reporter;

const FILE_INTERVAL: Duration = Duration::from_secs(1);
/// Reading every process's name costs more than looking for one file.
const LOOKS_PER_SCAN: u32 = 30;

/// Keeps the report's facts about the host current.
pub struct Lookout {
    reboot_required_file: PathBuf,
    shares_host: bool,
    docker_socket: PathBuf,
    haproxy: Option<PathBuf>,
    address: std::net::IpAddr,
    has_firewall: bool,
    reporter: Reporter,
}

impl Lookout {
    /// Takes the first look, so that no report goes out without it.
    pub fn new(settings: &Settings, address: std::net::IpAddr, reporter: Reporter) -> Self {
        let lookout = Self {
            reboot_required_file: settings.reboot_required_file.clone(),
            shares_host: settings.shares_host,
            docker_socket: settings.docker_socket.clone(),
            haproxy: settings.haproxy.clone(),
            address,
            has_firewall: settings.keepers == crate::keeper::Keepers::Units,
            reporter,
        };
        lookout
            .reporter
            .edit_host(|host| host.architecture = Some(crate::docker::architecture().into()));
        lookout.look(true);
        lookout
    }

    fn look(&self, scans: bool) {
        let programs = (scans && !self.shares_host).then(|| programs::vital("/proc".as_ref()));
        let has_docker = self.docker_socket.exists();
        self.reporter.edit_host(|host| {
            host.docker_problem =
                (!has_docker).then(|| format!("there is no {}", self.docker_socket.display()));
            if scans || host.haproxy_problem.is_some() {
                host.haproxy_problem = crate::proxy::Haproxy::find(self.haproxy.as_deref())
                    .is_none()
                    .then(|| "it is not installed".into());
            }
            if scans && has_docker && self.address.is_loopback() {
                host.container_gateway = crate::docker::bridge_address();
            }
            if scans || host.rsync_problem.is_some() {
                host.rsync_problem = crate::transfer::rsync::problem();
            }
            if scans && self.has_firewall {
                host.firewall_sources = crate::firewall::sources(self.address);
            }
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
