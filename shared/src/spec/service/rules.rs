//! The rules of a service that its types do not enforce.

use std::collections::BTreeSet;

use super::{
    Count, Health, MAX_LAUNCH_BYTES, MAX_REPLICAS, MAX_ROUTES, MAX_USES, Probe, Role, RunSpec,
    ServiceSpec,
};
use crate::base::text::quoted;
use crate::base::units::Period;
use crate::spec::container::Container;
use crate::spec::image::MAX_LAYERS;
use crate::spec::release::Autoscale;
use crate::spec::rule::{BrokenRule, require, require_period};
use crate::spec::secret::{MAX_FILES, MAX_FILES_SIZE, Piece};
use crate::spec::template::{Hole, Template, Variable};
use crate::spec::traffic::{Balance, Protocol};
use crate::spec::volume::Borrowed;
use crate::spec::{host_mount, volume};

const MAX_OPEN_TO: usize = 256;

impl ServiceSpec {
    /// The reader and the coordinator both apply them.
    pub fn check(&self) -> Result<(), BrokenRule> {
        self.run.check()?;
        self.check_traffic()?;
        self.check_network()?;
        self.check_borrowing()?;
        self.placement.check()?;
        self.check_count(self.count)?;
        self.check_release()?;
        self.check_job()?;
        self.check_queue()?;
        self.check_copies()?;
        require(
            self.scratch.len() <= volume::MAX_VOLUMES,
            "scratch",
            format_args!("the limit is {}", volume::MAX_VOLUMES),
        )?;
        for at in &self.scratch {
            at.check(true, "scratch")?;
        }
        for mount in self.run.all_volumes().values() {
            require(
                !self.scratch.contains(&mount.at),
                "scratch",
                format_args!("{} is under `volumes` too", mount.at),
            )?;
        }

        require(
            self.open_to.len() <= MAX_OPEN_TO,
            "open_to",
            format_args!("the limit is {MAX_OPEN_TO}"),
        )?;
        require(
            self.routes.len() <= MAX_ROUTES,
            "route",
            format_args!("the limit is {MAX_ROUTES}"),
        )?;
        require(
            self.routes.is_empty() || self.run.role == Role::Server,
            "route",
            "a service with `port = false` listens on nothing, so it cannot have a route",
        )?;
        let mut claims = BTreeSet::new();
        for route in &self.routes {
            require(
                claims.insert(route.claim()),
                "route",
                format_args!("{route} is listed twice"),
            )?;
        }
        require(
            self.update.surge > 0 || self.update.unavailable > 0,
            "update",
            "with `surge` and `unavailable` both 0, no replica could ever be replaced",
        )?;
        require_period("drain", self.drain, 0)?;
        require_period("update.deadline", self.update.deadline, 100)
    }

    fn check_borrowing(&self) -> Result<(), BrokenRule> {
        let run = &self.run;
        for (name, Borrowed { from, .. }) in &run.borrowed {
            require(
                *from != self.name,
                "volumes",
                format_args!("{name} is its own; leave out `from`"),
            )?;
            require(
                !run.volumes.contains_key(name),
                "volumes",
                format_args!("{name} is listed twice"),
            )?;
            require(
                self.count != Count::Global,
                "replicas",
                format_args!("it runs only beside {from}"),
            )?;
            require(
                run.container.is_some() || run.borrowed.values().all(|it| it.from == *from),
                "volumes",
                "a process runs as the user of the service whose volumes it shares, so that must be one",
            )?;
        }
        require(
            run.container.is_some()
                || run.all_volumes().values().all(|it| !it.read_only && !it.from_image),
            "volumes",
            "`read_only` and `from_image` need an `image`",
        )?;
        require(
            run.volumes.values().all(|it| !it.from_image || it.host_path.is_none()),
            "volumes",
            "Tidewall never fills a `host_path`, so it cannot have `from_image`",
        )
    }

    fn check_queue(&self) -> Result<(), BrokenRule> {
        if let Some(time) = self.queue {
            let checked = time.within(Period::seconds(1), super::MAX_QUEUE);
            checked.map_err(|problem| BrokenRule { key: "queue", problem })?;
        }
        for used in &self.restart_with {
            let is_used = self.run.uses.contains(used);
            require(is_used, "restart_with", format_args!("{used} is not in `uses`"))?;
        }
        require(
            self.restart_with.is_empty() || self.queue.is_some(),
            "restart_with",
            "all its replicas restart at once, so it cannot have `queue = false`",
        )
    }

    fn check_copies(&self) -> Result<(), BrokenRule> {
        self.copies.check()?;
        let volumes = &self.run.volumes;
        if let Some(rule) = self.copies.backup.as_ref().filter(|it| **it != Default::default()) {
            require(!volumes.is_empty(), "backup", "the service has no volume")?;
            self.run.check_words(&rule.command, "backup.command", self.run.role == Role::Server)?;
        }
        if self.copies.standby.is_some() {
            require(!volumes.is_empty(), "standby", "the service has no volume")?;
            require(self.count != Count::Global, "standby", "a global slot never leaves its node")?;
            require(
                volumes.values().all(|mount| mount.host_path.is_none()),
                "standby",
                "a `host_path` never leaves its host",
            )?;
        }
        Ok(())
    }

    fn check_release(&self) -> Result<(), BrokenRule> {
        let (run, is_server) = (&self.run, self.run.role == Role::Server);
        require(!run.uses.contains(&self.name), "uses", "a service cannot use itself")?;
        if let Some(hook) = &self.before_deploy {
            require(!hook.command.is_empty(), "before_deploy", "it must name a program")?;
            run.check_command(&hook.command, "before_deploy")?;
            require_period("before_deploy.timeout", hook.timeout, 100)?;
        }
        if let Some(canary) = self.update.canary {
            canary.check(self.update.surge)?;
            require(
                is_server && !run.persistent && self.traffic.externals.is_empty(),
                "update.canary",
                "a canary shares traffic with the old replicas, so it needs a port, and no volume or external server",
            )?;
        }
        let Some(rule) = self.autoscale else { return Ok(()) };
        rule.check()?;
        require(self.count == Count::Fixed(rule.min), "replicas", "it must begin at `min`")?;
        require(!run.persistent, "replicas", "a persistent service cannot scale by itself")?;
        require(
            is_server || rule.in_flight.is_none(),
            "replicas.in_flight",
            "a service with `port = false` gets no requests",
        )
    }

    fn check_job(&self) -> Result<(), BrokenRule> {
        let Some(job) = &self.job else { return Ok(()) };
        job.check()?;
        require(
            self.count == Count::Fixed(0)
                && self.run.role == Role::Worker
                && self.before_deploy.is_none(),
            "replicas",
            "a job has no replicas, port or `before_deploy`",
        )?;
        require(
            self.run.volumes.values().all(|mount| mount.host_path.is_some()),
            "volumes",
            "a job's runs go to any node, so it can have only a `host_path`",
        )
    }

    pub fn check_count(&self, count: Count) -> Result<(), BrokenRule> {
        let Count::Fixed(count) = count else { return Ok(()) };
        require(self.job.is_none() || count == 0, "replicas", "it is a job")?;
        if let Some(Autoscale { min, max, .. }) = self.autoscale {
            require(
                (min..=max).contains(&count),
                "replicas",
                format_args!("it scales by itself, from {min} to {max}"),
            )?;
        }
        self.check_count_for_network(count)?;
        require(count <= MAX_REPLICAS, "replicas", format_args!("the limit is {MAX_REPLICAS}"))?;
        require(
            count <= 1 || self.run.volumes.values().all(|mount| mount.host_path.is_none()),
            "replicas",
            "two replicas on one node would share their `host_path`; use 1, or \"global\" with `placement`",
        )
    }

    fn check_traffic(&self) -> Result<(), BrokenRule> {
        self.traffic.check()?;
        let (externals, runs) = (&self.traffic.externals, self.run.is_runnable());
        let only_external = !externals.is_empty() && self.count == Count::Fixed(0);
        require(runs || only_external, "command", "it must name a program")?;
        require(
            externals.is_empty() || !self.routes.is_empty() || self.traffic.protocol.is_some(),
            "external",
            "it needs a `route`, or a `protocol` if only other services call it",
        )?;
        require(
            self.traffic.protocol.is_none_or(|protocol| protocol == self.protocol()),
            "protocol",
            "it does not go with its routes: a `tcp` route speaks \"tcp\", and any other HTTP",
        )?;
        require(
            externals.is_empty()
                || !matches!(self.run.health.probe, Probe::Command { .. } | Probe::Image),
            "health.command",
            "an external server cannot be checked by a command",
        )?;
        require(
            self.protocol() == Protocol::Http || self.traffic.tuning.balance != Balance::Uri,
            "balance",
            "a `tcp` route has no URI",
        )?;
        require(
            !self.traffic.sticky
                || (self.protocol() == Protocol::Http && self.run.role == Role::Server),
            "sticky",
            "a cookie needs an HTTP `route` or `protocol`; `balance = \"source\"` ties a TCP client to a replica",
        )?;
        require(
            self.run.http2.is_none()
                || (self.protocol() == Protocol::Http && self.run.role == Role::Server),
            "protocol",
            "a service with `port = false` or a `tcp` route speaks no HTTP/2",
        )?;
        let weighted = (runs && self.traffic.weight > 0)
            || externals.iter().any(|external| external.weight > 0);
        require(
            weighted,
            if runs { "weight" } else { "external" },
            "with every weight 0, no server would get a request",
        )
    }
}

impl RunSpec {
    /// For one that runs once, with this environment.
    pub fn check_command(&self, command: &[Template], key: &'static str) -> Result<(), BrokenRule> {
        self.check_words(command, key, false)
    }

    fn check_words(
        &self,
        command: &[Template],
        key: &'static str,
        has_port: bool,
    ) -> Result<(), BrokenRule> {
        let size: usize = command.iter().map(|word| word.size() + 1).sum();
        require(size <= MAX_LAUNCH_BYTES, key, "it is over the limit of 128KiB")?;
        for word in command {
            require(
                has_port || !word.uses(Variable::Port),
                key,
                "it listens on nothing, so it has no ${PORT}",
            )?;
            self.check_text(key, word)?;
        }
        Ok(())
    }

    fn check_text(&self, key: &'static str, text: &Template) -> Result<(), BrokenRule> {
        require(
            !text.map_private(|it| it.into()).to_string().contains('\0'),
            key,
            "it holds a NUL character",
        )?;
        for hole in text.holes() {
            self.check_hole(key, hole)?;
        }
        Ok(())
    }

    fn check_hole(&self, key: &'static str, hole: &Hole) -> Result<(), BrokenRule> {
        match hole {
            Hole::Variable(variable) => require(
                self.role == Role::Server || *variable != Variable::Port,
                key,
                "a service with `port = false` has no ${PORT}",
            ),
            Hole::HostOf(used) | Hole::PortOf(used) => {
                require(self.uses.contains(used), key, format_args!("`uses` lacks {used}"))
            }
            Hole::Port(name) => {
                let is_known = self.ports.0.iter().any(|it| it.name == *name);
                require(is_known, key, format_args!("`ports` lacks {name}"))
            }
            Hole::Peers => require(self.cluster, key, "only a cluster has peers"),
            Hole::Private(_) | Hole::Sealed(_) => {
                require(key == "env", key, "a hidden value can only be in a variable")
            }
            Hole::Secret(name) | Hole::SecretInUrl(name) => require(
                key == "env",
                key,
                format_args!(
                    "every user of a host can read a command line, so the secret {name} can only \
                     be in a variable or a file"
                ),
            ),
        }
    }

    /// Every text that can have variables, with its key.
    fn templates(&self) -> impl Iterator<Item = (&'static str, &Template)> {
        let Self {
            command,
            env,
            container,
            health: Health { probe, interval: _, timeout: _, min_uptime: _, restart_after: _ },
            // A file is delivered as it is.
            files: _,
            // The rest are plain values.
            artifact: _,
            role: _,
            reserve: _,
            stop_grace: _,
            stop_signal: _,
            http2: _,
            tls: _,
            limits: _,
            volumes: _,
            persistent: _,
            uses: _,
            secret_versions: _,
            mounts: _,
            ports: _,
            cluster: _,
            borrowed: _,
        } = self;
        let probe_command = match probe {
            Probe::Command { command } => &command[..],
            Probe::Http { path: _, host: _, status: _ } | Probe::Implicit | Probe::Image => &[],
        };
        (command.iter().map(|text| ("command", text)))
            .chain(env.values().map(|text| ("env", text)))
            .chain(container.iter().flat_map(Container::templates))
            .chain(probe_command.iter().map(|text| ("health.command", text)))
    }

    fn check_mounts_and_uses(&self) -> Result<(), BrokenRule> {
        let in_container = self.container.is_some();
        let volumes = self.all_volumes();
        for mount in volumes.values() {
            mount.at.check(in_container, "volumes")?;
        }
        let layers = self.container.as_ref().map_or(0, |it| it.image.layers().len());
        require(layers <= MAX_LAYERS, "image", format_args!("the limit is {MAX_LAYERS} layers"))?;
        require(self.files.len() <= MAX_FILES, "files", format_args!("the limit is {MAX_FILES}"))?;
        let mut size = 0;
        for (at, content) in &self.files {
            at.check(in_container, "files")?;
            let is_supported = in_container || content.shipped().is_none();
            require(
                is_supported,
                "files",
                format_args!("{at} is shipped, which needs an `image`"),
            )?;
            // Docker mounts the outer one first. A process has only links and plain files.
            let may_hold = |outer: &Piece| in_container && outer.is_folder();
            let mut others = self.files.iter().filter(|(other, _)| *other != at);
            let mut volumes = volumes.values().map(|mount| &mount.at);
            let clashes = others.any(|(other, outer)| at.is_within(other) && !may_hold(outer))
                || volumes.any(|volume| {
                    volume == at
                        || (volume.is_within(at) && !may_hold(content))
                        || (at.is_within(volume) && !in_container)
                });
            require(!clashes, "files", format_args!("{at} overlaps a volume or another file"))?;
            size += if let Piece::Text(text) = content { text.len() as u64 } else { 0 };
        }
        require(
            size <= MAX_FILES_SIZE.0,
            "files",
            format_args!("together they are over the limit of {MAX_FILES_SIZE}"),
        )?;
        require(self.uses.len() <= MAX_USES, "uses", format_args!("the limit is {MAX_USES}"))?;
        let mut names = BTreeSet::new();
        for (name, _) in self.uses.iter().flat_map(|it| Hole::address_variables(it, it)) {
            let is_new = names.insert(name.clone());
            require(is_new, "uses", format_args!("two of them would set {name}"))?;
        }
        Ok(())
    }

    fn check_sandbox_and_host_mounts(&self) -> Result<(), BrokenRule> {
        let mut taken: Vec<_> = (self.volumes.values().map(|it| &it.at))
            .chain(self.borrowed.values().map(|it| &it.at))
            .chain(self.files.keys())
            .collect();
        if let Some(sandbox) = self.container.as_ref().map(|it| &it.options.sandbox) {
            sandbox.check()?;
            for at in sandbox.tmpfs.keys() {
                require(
                    !taken.contains(&at),
                    "tmpfs",
                    format_args!("{at} is a volume or a file too"),
                )?;
                taken.push(at);
            }
        }
        host_mount::check(&self.mounts, &taken, self.container.is_some())
    }

    fn check(&self) -> Result<(), BrokenRule> {
        self.check_sandbox_and_host_mounts()?;
        self.check_mounts_and_uses()?;
        self.limits.check(self.reserve)?;
        volume::check(&self.all_volumes(), self.container.is_some())?;
        require(
            self.persistent || self.volumes.is_empty(),
            "persistent",
            "a service with a volume is always persistent",
        )?;
        match &self.health.probe {
            Probe::Command { command } => {
                require(!command.is_empty(), "health.command", "it must name a program")?;
            }
            Probe::Http { status, .. } => {
                require(
                    self.role == Role::Server,
                    "health",
                    "a service with `port = false` cannot have an HTTP check; use `command`",
                )?;
                let sound = 100 <= status.first && status.first <= status.last && status.last < 600;
                require(sound, "health.status", "use a status from 100 to 599")?;
            }
            Probe::Image => {
                require(self.container.is_some(), "health.image", "this needs an `image`")?;
            }
            Probe::Implicit => {}
        }
        let program = self.command.first().map(Template::to_string).unwrap_or_default();
        require(
            self.command.is_empty() || !program.is_empty(),
            "command",
            "it must name a program",
        )?;
        require(
            self.artifact.is_some()
                || self.container.is_some()
                || program.starts_with(['/', '$'])
                || !program.contains('/'),
            "command",
            format_args!(
                "{} is relative to the replica's working folder, which is empty without an `artifact`",
                quoted(&program)
            ),
        )?;
        let mut bytes: usize = self.env.keys().map(|name| name.as_str().len()).sum();
        for (key, text) in self.templates() {
            bytes += text.size() + 1;
            require(
                bytes <= MAX_LAUNCH_BYTES,
                key,
                "commands and environment together are over the limit of 128KiB",
            )?;
            self.check_text(key, text)?;
        }
        require_period("stop_grace", self.stop_grace, 0)?;
        require_period("health.interval", self.health.interval, 10)?;
        require_period("health.timeout", self.health.timeout, 10)?;
        if let Some(time) = self.health.restart_after {
            require_period("health.restart_after", time, 100)?;
        }
        require_period("health.min_uptime", self.health.min_uptime, 0)
    }
}
