//! Turns a wanted container into Docker's request to create one.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::Context;
use files::disk::{self, Survives};
use reqwest::Method;
use serde_json::{Value, json};
use shared::spec::container::ContainerOptions;
use shared::spec::secret::Piece;
use shared::spec::volume::{Mount, MountPath};
use shared::wire::replica::{PortPurpose, WantedReplica};
use shared::wire::workload::WantedContainer;

use super::attachment::ATTACHMENT_FILE;
use super::container::{HANDLE_FILE, Handle};
use super::{Docker, bridge_address, image_check, image_volumes, network, sandbox, shipped_files};
use crate::names;
use crate::runtime::secrets;
use crate::storage::volumes::sources;

/// A file or folder of the host, within the container.
struct Bind {
    source: PathBuf,
    at: String,
    read_only: bool,
}

/// A container that is about to be created.
pub struct Creation<'a> {
    replica: &'a WantedReplica,
    container: &'a WantedContainer,
    /// As Docker describes it.
    image: Value,
    env: BTreeMap<String, String>,
    binds: Vec<Bind>,
    image_volumes: BTreeMap<MountPath, String>,
    /// Whether the host can make its names lead anywhere.
    has_names: bool,
    is_isolated: bool,
}

impl<'a> Creation<'a> {
    /// Makes the folders and files that are to be mounted.
    pub async fn prepare(
        docker: &Docker,
        state_dir: &Path,
        dir: &Path,
        replica: &'a WantedReplica,
        container: &'a WantedContainer,
        image_id: &str,
        has_names: bool,
    ) -> anyhow::Result<Self> {
        let image = docker.inspect("images", image_id).await?.context("its image is gone")?;
        let user = user_of(container, &image);
        let mut binds = bind_volumes(state_dir, replica, user)?;
        binds.extend(bind_files(replica, dir)?);
        binds.extend(replica.mounts.iter().map(|(at, mount)| Bind {
            source: mount.host_path.as_str().into(),
            at: at.to_string(),
            read_only: mount.read_only,
        }));
        let env = secrets::environment(replica)?;
        image_volumes::pin(dir).await?;
        let image_volumes = image_volumes::name(state_dir, replica, &image)?;
        Ok(Self {
            replica,
            container,
            image,
            env,
            binds,
            image_volumes,
            has_names,
            is_isolated: false,
        })
    }

    /// The firewall must know an isolated one's link before its program starts, so it gets a holder.
    pub fn isolated(self, is_isolated: bool) -> Self {
        Self { is_isolated, ..self }
    }

    pub fn user(&self) -> &str {
        user_of(self.container, &self.image)
    }

    pub fn has_image_volumes(&self) -> bool {
        !self.image_volumes.is_empty()
    }

    fn gets_names(&self) -> bool {
        self.has_names && !self.replica.names.is_empty()
    }

    fn holder(&self) -> Option<String> {
        let is_needed =
            (self.is_isolated || self.gets_names()) && !self.replica.is_on_host_network();
        is_needed.then(|| format!("tidewall-{}-network", self.replica.id))
    }

    /// All that belongs to its network name space, as a part of a request to create a container.
    fn network(&self) -> Value {
        let WantedContainer { port, options, .. } = self.container;
        let is_on_host = options.uses_host_network();
        let (mut exposed, mut published) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for (port, at) in bindings(self.replica, *port, bridge_address()).filter(|_| !is_on_host) {
            exposed.insert(port.clone(), json!({}));
            published
                .entry(port)
                .or_default()
                .push(json!({ "HostIp": at.ip(), "HostPort": at.port().to_string() }));
        }
        // Docker maps its host name to its own address, on which it can also listen.
        let slot_name = self.replica.slot_name.as_ref().filter(|_| !is_on_host);
        let names = names::hosts(&self.replica.names)
            .filter(|(name, _)| self.has_names && Some(*name) != slot_name);
        let names = names.map(|(name, address)| json!(format!("{name}:{address}")));
        let sandbox = &options.sandbox;
        let sysctls = sandbox.sysctls.iter().filter(|(name, _)| name.is_of_network());
        json!({
            "Hostname": slot_name.map_or(json!(sandbox.hostname), |it| json!(it)),
            "ExposedPorts": exposed,
            "HostConfig": {
                "NetworkMode": if is_on_host { "host" } else { "bridge" },
                "PortBindings": published,
                "ExtraHosts": sandbox.extra_hosts.iter().map(|it| json!(it)).chain(names).collect::<Vec<_>>(),
                "Dns": sandbox.dns,
                "Sysctls": sysctls.collect::<BTreeMap<_, _>>(),
            },
        })
    }

    fn to_json(&self) -> Value {
        // No `..`, so that a new key does not compile until Docker is told of it.
        let WantedContainer {
            options: ContainerOptions { user, entrypoint, init, sandbox },
            // `network` publishes it.
            port: _,
            // `Images::ensure` has got it, and `self.image` describes it.
            image: _,
            // `image_volumes::name` leaves these to Docker.
            scratch: _,
        } = self.container;
        let replica = self.replica;
        let mount = |bind: &Bind| json!({ "Type": "bind", "Source": bind.source, "Target": bind.at, "ReadOnly": bind.read_only });
        let limits = replica.limits;
        // Docker drops the image's command with its entry point, which would leave nothing to run.
        let command = match (&replica.command[..], entrypoint.as_deref()) {
            ([], Some([])) => self.image["Config"]["Cmd"].clone(),
            ([], _) => Value::Null,
            (command, _) => json!(command),
        };
        let mut request = json!({
            "Image": self.image["Id"],
            "Cmd": command,
            // To Docker an empty list is no entry point given, and one empty word is none at all.
            "Entrypoint": entrypoint.as_ref().map(|words| match &words[..] {
                [] => json!([""]),
                words => json!(words),
            }),
            "User": user,
            "StopSignal": replica.stop_signal,
            "Env": self.env.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>(),
            "Labels": { "tidewall.service": replica.service, "tidewall.slot": replica.slot.to_string() },
            // The agent runs the checks, the image's own too.
            "Healthcheck": { "Test": ["NONE"] },
            "HostConfig": {
                "Mounts": self.binds.iter().map(mount).chain(image_volumes::as_mounts(&self.image_volumes)).collect::<Vec<_>>(),
                "Init": init,
                // The keeper has the log, within its bounds and without the secrets.
                "LogConfig": { "Type": "none" },
                "Memory": limits.memory,
                "MemorySwap": limits.memory,
                "CpuPeriod": limits.cpu.map(|_| 100_000),
                "CpuQuota": limits.cpu.map(|cpu| cpu.0 * 100),
                "PidsLimit": limits.pids,
            },
        });
        merge(&mut request, sandbox::request(sandbox));
        let joined = self
            .holder()
            .map(|it| json!({ "HostConfig": { "NetworkMode": format!("container:{it}") } }));
        merge(&mut request, joined.unwrap_or_else(|| self.network()));
        request
    }

    /// Docker fills an empty volume of its own when it creates a container. So this one, which is never
    /// started, has our folders as such volumes.
    fn filler(&self) -> Option<Value> {
        let is_filled = |bind: &&Bind| {
            self.replica.volumes.values().any(|it| it.from_image && it.at.as_str() == bind.at)
                && is_empty(&bind.source)
        };
        let volume = |bind: &Bind| {
            let options = json!({ "type": "none", "o": "bind", "device": bind.source });
            json!({ "Type": "volume", "Target": bind.at, "VolumeOptions": { "DriverConfig": { "Name": "local", "Options": options } } })
        };
        let mounts: Vec<_> = self.binds.iter().filter(is_filled).map(volume).collect();
        (!mounts.is_empty()).then(|| json!({ "Image": self.image["Id"], "Cmd": ["none"], "HostConfig": { "Mounts": mounts } }))
    }

    /// In place of any that a crash or a reboot has left.
    pub async fn create(&self, docker: &Docker, dir: &Path) -> anyhow::Result<()> {
        let handle = Handle {
            socket: docker.socket().to_owned(),
            name: format!("tidewall-{}", self.replica.id),
            stop_grace: self.replica.stop_grace,
            memory_limit: self.replica.limits.memory,
            keeps_volumes: true,
            has_terminal: self.container.options.sandbox.tty,
            image_check: image_check::command(&self.image["Config"]),
            holder: self.holder(),
            lacks_names: self.is_isolated && !self.gets_names(),
        };
        let _ = fs::remove_file(dir.join(ATTACHMENT_FILE));
        disk::save(&dir.join(HANDLE_FILE), &handle, Survives::PowerLoss)?;
        handle.remove(docker).await?;
        let request = self.to_json();
        if let Some(filler) = self.filler() {
            let create = docker.lengthy(Method::POST, "/containers/create");
            let filled = docker.send(create.query(&[("name", &handle.name)]).json(&filler)).await;
            filled.context("cannot fill its volumes from the image")?;
            handle.remove(docker).await?;
        }
        shipped_files::make_mount_points(dir, self.replica, &self.image, &request)?;
        let create = async |name: &str, request: &Value| {
            let create = docker.request(Method::POST, "/containers/create");
            docker.send(create.query(&[("name", name)]).json(request)).await.map(drop)
        };
        if let Some(name) = &handle.holder {
            let mut holder = network::holder_request(docker, dir).await?;
            merge(&mut holder, self.network());
            create(name, &holder).await?;
        }
        create(&handle.name, &request).await
    }
}

/// Each port inside, as Docker spells it, with where it is published. Other containers cannot reach
/// the host's loopback, so what they are to reach directly is on the `bridge` too.
fn bindings(
    replica: &WantedReplica,
    port: Option<u16>,
    bridge: Option<IpAddr>,
) -> impl Iterator<Item = (String, SocketAddr)> {
    let main = replica.listen.map(|at| (port.unwrap_or(at.port()), false, at));
    let further = replica
        .further_ports
        .iter()
        .map(|it| (it.number, it.purpose == PortPurpose::Udp, it.listen));
    main.into_iter().chain(further).flat_map(move |(number, is_udp, at)| {
        let twin =
            bridge.filter(|_| at.ip().is_loopback() && (is_udp || replica.slot_name.is_some()));
        let port = format!("{number}/{}", if is_udp { "udp" } else { "tcp" });
        [at.ip()]
            .into_iter()
            .chain(twin)
            .map(move |ip| (port.clone(), SocketAddr::new(ip, at.port())))
    })
}

/// Adds a part of a request to the whole, table by table.
fn merge(whole: &mut Value, part: Value) {
    match (whole, part) {
        (Value::Object(whole), Value::Object(part)) => {
            for (key, value) in part {
                merge(whole.entry(key).or_insert(Value::Null), value);
            }
        }
        (whole, part) => *whole = part,
    }
}

/// Empty for Docker's default, which is root.
fn user_of<'a>(container: &'a WantedContainer, image: &'a Value) -> &'a str {
    let user = container.options.user.as_ref().map(|user| user.as_str());
    user.or(image["Config"]["User"].as_str()).unwrap_or_default()
}

fn is_empty(folder: &Path) -> bool {
    fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none())
}

/// An empty volume is opened to the container's `user`. The folders above it keep the host's users out.
fn bind_volumes(
    state_dir: &Path,
    replica: &WantedReplica,
    user: &str,
) -> anyhow::Result<Vec<Bind>> {
    let bind = |((source, mount), name): ((PathBuf, &Mount), _)| {
        if mount.host_path.is_none() && is_empty(&source) {
            let (uid, gid) = super::numeric_ids(user);
            // Its lender has the say.
            let is_given = uid.is_some()
                && !replica.lenders.contains_key(name)
                && chown(&source, uid, gid).is_ok();
            let _ = fs::set_permissions(
                &source,
                Permissions::from_mode(if is_given { 0o755 } else { 0o777 }),
            );
        }
        Bind { source, at: mount.at.to_string(), read_only: mount.read_only }
    };
    Ok(sources(state_dir, replica)?.into_iter().zip(replica.volumes.keys()).map(bind).collect())
}

/// Any user in the container can read them; on the host, the folder keeps others out.
fn bind_files(replica: &WantedReplica, dir: &Path) -> anyhow::Result<Vec<Bind>> {
    let folder = dir.join("files");
    disk::create_private_dir(&folder)?;
    let bind = |(number, (at, content)): (usize, (&MountPath, &Piece))| {
        if let Some(file) = content.shipped() {
            let source = shipped_files::source(dir, at, file);
            return Ok(Bind { source, at: at.to_string(), read_only: !file.writable });
        }
        let source = folder.join(number.to_string());
        secrets::write_file(&source, content, &replica.secrets, 0o444)
            .with_context(|| format!("cannot write the file {at}"))?;
        Ok(Bind { source, at: at.to_string(), read_only: true })
    };
    replica.files.iter().enumerate().map(bind).collect()
}
