//! Keeps the report's facts about the host current.

use std::path::PathBuf;
use std::time::Duration;

use super::{firewall, programs};
use crate::keeper::Keepers;
use crate::nft;
use crate::proxy::Haproxy;
use crate::reports::Reporter;
use crate::runtime::docker;
use crate::settings::Settings;
use crate::storage::rsync;

const FILE_INTERVAL: Duration = Duration::from_secs(1);
/// Reading every process's name costs more than looking for one file.
const LOOKS_PER_SCAN: u32 = 30;

pub struct HostMonitor {
    reboot_required_file: PathBuf,
    shares_host: bool,
    docker_socket: PathBuf,
    haproxy: Option<PathBuf>,
    address: std::net::IpAddr,
    has_firewall: bool,
    reporter: Reporter,
}

impl HostMonitor {
    /// Takes the first look, so that no report goes out without it.
    pub fn new(settings: &Settings, address: std::net::IpAddr, reporter: Reporter) -> Self {
        let monitor = Self {
            reboot_required_file: settings.reboot_required_file.clone(),
            shares_host: settings.shares_host,
            docker_socket: settings.docker_socket.clone(),
            haproxy: settings.haproxy.clone(),
            address,
            has_firewall: settings.keepers == Keepers::Units,
            reporter,
        };
        monitor.reporter.edit_host(|host| host.architecture = Some(docker::architecture().into()));
        monitor.look(true);
        monitor
    }

    fn look(&self, scans: bool) {
        let programs = (scans && !self.shares_host).then(|| programs::vital("/proc".as_ref()));
        let has_docker = self.docker_socket.exists();
        self.reporter.edit_host(|host| {
            host.docker_problem =
                (!has_docker).then(|| format!("there is no {}", self.docker_socket.display()));
            if scans || host.haproxy_problem.is_some() {
                host.haproxy_problem = Haproxy::find(self.haproxy.as_deref())
                    .is_none()
                    .then(|| "it is not installed".into());
            }
            if scans && has_docker && self.address.is_loopback() {
                host.container_gateway = docker::bridge_address();
            }
            if scans || host.rsync_problem.is_some() {
                host.rsync_problem = rsync::problem();
            }
            if scans {
                let of_address =
                    self.address.is_ipv6().then(|| "its fleet address is not IPv4".to_owned());
                let of_nft = nft::path().is_none().then(|| "nftables is not installed".into());
                host.container_names_problem = of_address.clone().or(of_nft);
                if !self.has_firewall || of_address.is_some() {
                    host.process_names_problem =
                        of_address.or(Some("only an installed host gives processes names".into()));
                }
            }
            if scans && self.has_firewall {
                host.firewall_sources = firewall::sources(self.address);
            }
            host.reboot_required = self.reboot_required_file.exists();
            if let Some(programs) = programs {
                host.vital_programs = programs;
            }
        });
    }

    pub async fn run(self) {
        for count in (1..=LOOKS_PER_SCAN).cycle() {
            tokio::time::sleep(FILE_INTERVAL).await;
            self.look(count == LOOKS_PER_SCAN);
        }
    }
}
