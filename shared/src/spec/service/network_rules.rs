//! The rules of a service's ports and host names.

use super::{Count, MAX_CLUSTER_SLOTS, Role, ServiceSpec};
use crate::base::text::joined;
use crate::spec::rule::{BrokenRule, require};

const MAX_ALIASES: usize = 16;
/// With a hyphen and the slot's number, it must fit in a host name.
const MAX_CLUSTER_NAME: usize = 60;

impl ServiceSpec {
    pub(super) fn check_network(&self) -> Result<(), BrokenRule> {
        self.check_ports()?;
        self.check_routes_of_ports()?;
        self.check_cluster()?;
        let aliases = &self.aliases;
        require(
            aliases.len() <= MAX_ALIASES,
            "aliases",
            format_args!("the limit is {MAX_ALIASES}"),
        )?;
        let is_plain = |name: &str| {
            !name.starts_with('*') && name != "localhost" && !name.ends_with(".internal")
        };
        match aliases.iter().find(|it| !is_plain(it.as_str())) {
            Some(alias) => {
                require(false, "aliases", format_args!("{alias} cannot be a service's name"))
            }
            None => Ok(()),
        }
    }

    fn check_ports(&self) -> Result<(), BrokenRule> {
        let (run, main) = (&self.run, self.run.ports.main());
        run.ports.check()?;
        require(
            run.ports.is_empty()
                || (main.is_some() == (run.role == Role::Server)
                    && run.port_number() == main.map(|it| it.number)),
            "ports",
            "they do not go with `port`",
        )?;
        require(
            run.ports.further().next().is_none() || self.traffic.externals.is_empty(),
            "ports",
            "an external server has one port",
        )?;
        let on_host = run.container.as_ref().is_some_and(|it| it.options.uses_host_network());
        require(
            !on_host || run.ports.udp().all(|it| it.published() == Some(it.number)),
            "ports",
            "on the host's network, a port cannot be published under another number",
        )?;
        require(
            run.persistent || run.fixed_ports().is_empty(),
            "persistent",
            format_args!(
                "two replicas cannot share the node's port {}, so it needs `persistent = true`",
                joined(run.fixed_ports(), ", ")
            ),
        )
    }

    fn check_routes_of_ports(&self) -> Result<(), BrokenRule> {
        let ports = &self.run.ports;
        for name in self.routes.iter().filter_map(|it| it.port()) {
            let why = if ports.udp().any(|it| it.name == *name) {
                "is UDP, which the edges cannot carry"
            } else {
                "is not in `ports`"
            };
            require(
                ports.further().any(|it| it.name == *name),
                "route",
                format_args!("{name} {why}"),
            )?;
        }
        for port in ports.further().map(Some).chain([None]) {
            let protocol = port.map_or(self.protocol(), |it| self.protocol_of(it));
            require(
                self.routes_to(port.map(|it| &it.name)).all(|it| it.protocol() == protocol),
                "route",
                "a port has HTTP routes or `tcp` routes, not both; `ports` gives a service several",
            )?;
            require(
                port.and_then(|it| it.protocol().0).is_none_or(|it| it == protocol),
                "ports",
                "a `protocol` does not go with its routes: a `tcp` route speaks \"tcp\", and any other HTTP",
            )?;
        }
        Ok(())
    }

    fn check_cluster(&self) -> Result<(), BrokenRule> {
        let run = &self.run;
        if !run.cluster {
            return Ok(());
        }
        require(
            run.persistent,
            "cluster",
            "a name stands for one replica, so it must be persistent",
        )?;
        require(run.role == Role::Server, "cluster", "it needs a TCP port")?;
        require(self.count != Count::Global, "cluster", "it needs a number of `replicas`")?;
        require(
            self.name.bare().as_str().len() <= MAX_CLUSTER_NAME,
            "cluster",
            format_args!("its name may have {MAX_CLUSTER_NAME} characters"),
        )?;
        require(
            run.container.as_ref().is_none_or(|it| it.options.sandbox.hostname.is_none()),
            "hostname",
            "each slot of a cluster has its own",
        )
    }

    pub(super) fn check_count_for_network(&self, count: u32) -> Result<(), BrokenRule> {
        require(
            !self.run.cluster || count <= MAX_CLUSTER_SLOTS,
            "replicas",
            format_args!("a cluster has up to {MAX_CLUSTER_SLOTS}"),
        )?;
        require(
            count <= 1 || self.run.fixed_ports().is_empty(),
            "replicas",
            "two replicas on one node would need the same port; use 1, or \"global\" with `placement`",
        )
    }
}
