//! `tidewall init`: starts the coordinator, and joins its host to the new fleet.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use agent::Member;
use serde_json::json;
use shared::api::absence::Standing;
use shared::base::text::joined;
use shared::base::units::Period;
use shared::wire::node::{Grant, NodeRole};
use transport::http::address;
use transport::pki::ca::Authority;
use transport::pki::token::{Purpose, Token};

use super::settings_file::{self, SettingsFile};
use super::{join, systemd};
use crate::args::{InitFlags, JoinFlags};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::token;

/// The networks of this host's own containers and virtual machines, which no other host is on.
const INNER_INTERFACES: [&str; 7] = ["docker", "br-", "veth", "virbr", "lxcbr", "lxdbr", "podman"];
const OWN_JOIN: Period = Period::seconds(120);

pub async fn run(flags: InitFlags, output: Output) -> Result<(), Failure> {
    let _host = systemd::take_host("init")?;
    let mut file = SettingsFile::open(settings_file::COORDINATOR)?;
    let old: coordinator::Settings = file.parse()?;
    let has_fleet = Authority::exists_in(&old.state_dir);
    if !has_fleet && Member::load(&SettingsFile::of_agent(None)?)?.is_some() {
        let message = "this host is a node of a fleet already. To begin a new one, first run `tidewall leave`";
        return Err(Failure::new("conflict", message));
    }
    let address = match (flags.address, file.get("address").map(|_| old.address)) {
        (Some(given), Some(old)) if has_fleet && given != old => {
            let message = format_args!(
                "this host's coordinator is at {old}, where its nodes look for it; `tidewall readdress` moves it"
            );
            return Err(Failure::new("conflict", message));
        }
        (Some(address), _) | (None, Some(address)) => address,
        (None, None) => private_address()?,
    };
    if address.is_unspecified() || !address::is_own(address) {
        return Err(Failure::bad_input(format_args!("{address} is not an address of this host")));
    }
    file.set("address", address.to_string());
    systemd::bring_up(systemd::COORDINATOR, file.save()?)?;

    let client_file = old.state_dir.join(coordinator::CLIENT_FILE);
    let connection = Connection::open(Some(&client_file))?;
    let workers = Grant {
        roles: vec![NodeRole::Worker],
        group: Default::default(),
        labels: Default::default(),
    };
    let issued = token::create(&connection, workers, flags.valid_for).await?;
    let listens_at = SocketAddr::new(address, old.port);
    let own = match flags.coordinator_only {
        true => None,
        false => Some(join_own_fleet(&connection, listens_at, &flags).await?),
    };

    let command = format!("tidewall join {listens_at} --token {}", issued.token);
    output.say(format_args!("The coordinator is running at {listens_at}."));
    own.iter().for_each(|own| output.say(join::summary(own)));
    output.say(format_args!(
        "\nTo add a worker within {}, run this on it as root:\n\n  {command}\n\n\
         `tidewall token create` makes tokens for edges, groups and labels.\n\
         `tidewall dashboard` shows the fleet in a browser.",
        flags.valid_for
    ));
    output.document(&json!({
        "coordinator": listens_at,
        "node": own.map(|own| own.name),
        "token": issued.token,
        "expires_at": issued.expires_at,
        "join_command": command,
    }));
    Ok(())
}

async fn join_own_fleet(
    connection: &Connection,
    coordinator: SocketAddr,
    flags: &InitFlags,
) -> Result<Standing, Failure> {
    let roles = [
        (flags.worker || !flags.edge).then_some(NodeRole::Worker),
        (flags.edge || !flags.worker).then_some(NodeRole::Edge),
    ];
    let grant = Grant {
        roles: roles.into_iter().flatten().collect(),
        group: flags.group.clone(),
        labels: flags.labels.iter().cloned().collect(),
    };
    let text = token::create(connection, grant, OWN_JOIN).await?.token;
    let token = Token::parse(Purpose::Join, &text).map_err(Failure::bad_input)?;
    let flags = JoinFlags {
        coordinator: coordinator.to_string(),
        token: text,
        name: flags.name.clone(),
        address: Some(coordinator.ip()),
        wait: OWN_JOIN,
        yes: true,
    };
    join::join(&flags, &token).await
}

pub fn private_address() -> Result<IpAddr, Failure> {
    choose(address::of_interfaces()?.into_iter()).map_err(Failure::bad_input)
}

/// The one private address, with IPv4 before IPv6.
fn choose(addresses: impl Iterator<Item = (String, IpAddr)>) -> Result<IpAddr, String> {
    let usable = addresses.filter(|(interface, address)| {
        address::is_private(*address)
            && !address.is_loopback()
            && !matches!(address, IpAddr::V4(v4) if v4.is_link_local())
            && !INNER_INTERFACES.iter().any(|prefix| interface.starts_with(prefix))
    });
    let (v4, v6): (BTreeSet<_>, _) = usable.map(|(_, address)| address).partition(IpAddr::is_ipv4);
    match &Vec::from_iter(if v4.is_empty() { v6 } else { v4 })[..] {
        [only] => Ok(*only),
        [] => Err(
            "this host has no private address, and traffic to replicas is not encrypted. Use a \
                   private network, or insist with --address; 127.0.0.1 will do for a fleet of one"
                .into(),
        ),
        several => Err(format!(
            "this host has the private addresses {}; choose one with --address",
            joined(several, ", ")
        )),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_single_private_address_is_chosen() {
        let choose = |list: &str| {
            let pairs = list.split(' ').filter_map(|pair| pair.split_once('='));
            super::choose(pairs.map(|(name, address)| (name.into(), address.parse().unwrap())))
                .map(|address| address.to_string())
        };
        let usual = "lo=127.0.0.1 eth0=203.0.113.9 eth0=169.254.3.3 docker0=172.17.0.1";
        assert!(choose(usual).unwrap_err().contains("no private address"));
        assert_eq!(choose(&format!("{usual} eth1=fd00::1")).unwrap(), "fd00::1");
        assert_eq!(choose(&format!("{usual} eth1=fd00::1 eth1=10.0.0.1")).unwrap(), "10.0.0.1");
        assert!(choose("eth0=10.0.0.1 wg0=10.9.0.1").unwrap_err().contains("10.0.0.1, 10.9.0.1"));
    }
}
