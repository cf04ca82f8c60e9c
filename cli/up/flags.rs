//! What the user asks of `up`.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::Args;
use shared::base::ids::{FleetName, NodeName};
use shared::base::text::{is_made_of, quoted};
use shared::wire::mesh::MeshNetwork;

use super::addresses::Given;
use super::facts::Facts;
use super::plan::Host;
use crate::failure::Failure;
use crate::flags::pair;
use crate::package::Package;
use crate::ssh::Destination;

/// Each takes a process and three file descriptors here.
const MAX_HOSTS: usize = 200;

#[derive(Args)]
pub struct UpFlags {
    /// As ssh takes them: USER@HOST, an alias, or ssh://USER@HOST:PORT. A new fleet's coordinator is the first
    #[arg(required = true, value_name = "HOST")]
    pub hosts: Vec<Destination>,
    /// The fleet's name, which its plans show [default: the context's, or else the first node's]
    #[arg(long, value_name = "NAME")]
    pub fleet: Option<FleetName>,
    /// Install this package instead of this program; may be repeated, for each architecture
    #[arg(long = "package", value_name = "DEB")]
    packages: Vec<PathBuf>,
    /// Install this with apt too, such as docker.io for containers; may be repeated
    #[arg(long = "with", value_name = "PACKAGE", value_parser = package_name)]
    pub more_packages: Vec<String>,
    /// A private network for a new fleet's mesh, which no host uses [default: 10.213.0.0/16]
    #[arg(long, value_name = "CIDR")]
    mesh_network: Option<MeshNetwork>,
    /// Leave the traffic between a new fleet's nodes unencrypted, on a private network that you trust
    #[arg(long, conflicts_with_all = ["mesh_network", "public_addresses"])]
    no_mesh: bool,
    /// This host faces users; may be repeated [default: the first of a new fleet]
    #[arg(long = "edge", value_name = "HOST", help_heading = "For single hosts")]
    edges: Vec<String>,
    /// Its name as a node [default: its own, unless another has that too]
    #[arg(long = "name", value_name = "HOST=NAME", value_parser = pair::<String, NodeName>, help_heading = "For single hosts")]
    names: Vec<(String, NodeName)>,
    /// The one of its own addresses that it is to use
    #[arg(long = "address", value_name = "HOST=IP", value_parser = pair::<String, IpAddr>, help_heading = "For single hosts")]
    addresses: Vec<(String, IpAddr)>,
    /// The address at which others reach it, if it does not have that itself
    #[arg(long = "public-address", value_name = "HOST=IP", value_parser = pair::<String, IpAddr>, help_heading = "For single hosts")]
    public_addresses: Vec<(String, IpAddr)>,
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
    /// Stop after the plan
    #[arg(long)]
    pub dry_run: bool,
}

/// apt takes a name that ends with a dash as one to remove.
fn package_name(text: &str) -> Result<String, String> {
    let is_plain = is_made_of(text, ".+-", 100)
        && text.starts_with(char::is_alphanumeric)
        && !text.ends_with('-');
    is_plain.then(|| text.into()).ok_or_else(|| format!("{} is not a package's name", quoted(text)))
}

/// A flag may leave out the user and the port.
fn means(given: &str, host: &Destination) -> bool {
    given == host.to_string() || given == host.host()
}

fn value_for<T: Clone>(pairs: &[(String, T)], host: &Destination) -> Option<T> {
    pairs.iter().rfind(|(given, _)| means(given, host)).map(|(_, value)| value.clone())
}

impl UpFlags {
    pub fn check(&self) -> Result<(), Failure> {
        if self.hosts.len() > MAX_HOSTS {
            return Err(Failure::bad_input(format_args!("one run takes up to {MAX_HOSTS} hosts")));
        }
        let addressed = self.addresses.iter().chain(&self.public_addresses).map(|it| &it.0);
        for given in self.edges.iter().chain(self.names.iter().map(|it| &it.0)).chain(addressed) {
            let why = match self.hosts.iter().filter(|host| means(given, host)).count() {
                0 => "is not among the hosts",
                1 => continue,
                _ => "could be several of the hosts; write it in full",
            };
            return Err(Failure::bad_input(format_args!("{} {why}", quoted(given))));
        }
        Ok(())
    }

    pub fn mesh_network(&self) -> Option<MeshNetwork> {
        (!self.no_mesh).then(|| self.mesh_network.unwrap_or_default())
    }

    pub fn packages(&self) -> Result<Vec<Package>, Failure> {
        let read = self.packages.iter().map(|path| Package::read(path).map_err(Failure::bad_input));
        let packages: Vec<_> = read.collect::<Result<_, _>>()?;
        for (at, package) in packages.iter().enumerate() {
            let clashes = |it: &Package| {
                it.architecture == package.architecture || it.version != package.version
            };
            if packages[..at].iter().any(clashes) {
                return Err(Failure::bad_input(
                    "give one --package for each architecture, all of one version",
                ));
            }
        }
        Ok(if packages.is_empty() { vec![Package::of_this_program()?] } else { packages })
    }

    pub fn host(&self, destination: &Destination, facts: Result<Facts, String>) -> Host {
        let is_edge = self.edges.iter().any(|given| means(given, destination));
        Host {
            destination: destination.clone(),
            facts,
            name: value_for(&self.names, destination),
            given: Given {
                address: value_for(&self.addresses, destination),
                public_address: value_for(&self.public_addresses, destination),
            },
            is_edge: (!self.edges.is_empty()).then_some(is_edge),
        }
    }
}
