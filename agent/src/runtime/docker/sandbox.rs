//! What Docker is told of a container's sandbox, but for its network.

use std::collections::BTreeMap;

use nix::sys::resource::{Resource, getrlimit};
use serde_json::{Value, json};
use shared::spec::sandbox::devices::{Device, GpuChoice, GpuRequest};
use shared::spec::sandbox::kernel::{Ulimit, UlimitName};
use shared::spec::sandbox::{NameSpace, Sandbox};

/// A part of a request to create a container.
pub fn request(sandbox: &Sandbox) -> Value {
    // No `..`, so that a new key does not compile until Docker is told of it.
    let Sandbox {
        working_dir,
        shm_size,
        ulimits,
        tmpfs,
        read_only,
        sysctls,
        cap_add,
        cap_drop,
        devices,
        gpus,
        privileged,
        security_opt,
        group_add,
        pid,
        tty,
        stdin_open,
        // `Creation::network` has these, and the network's `sysctls`.
        hostname: _,
        extra_hosts: _,
        dns: _,
        network_mode: _,
    } = sandbox;
    let sysctls: BTreeMap<_, _> =
        sysctls.iter().filter(|(name, _)| !name.is_of_network()).collect();
    let (unmasking, security_opt): (Vec<_>, Vec<_>) =
        security_opt.iter().partition(|it| it.unmasks_system_paths());
    // An empty list is none, and no list is Docker's own.
    let hidden_paths = (!unmasking.is_empty()).then(|| json!([]));
    let (mut nodes, mut requests) = (Vec::new(), gpus.iter().map(gpu_request).collect::<Vec<_>>());
    for device in devices {
        match device {
            Device::Node { source, target, permissions } => nodes.push(
                json!({ "PathOnHost": source, "PathInContainer": target, "CgroupPermissions": permissions }),
            ),
            Device::Named(name) => requests.push(json!({ "Driver": "cdi", "DeviceIDs": [name] })),
        }
    }
    json!({
        "WorkingDir": working_dir,
        "Tty": tty,
        "OpenStdin": stdin_open,
        "HostConfig": {
            "ShmSize": shm_size,
            "Ulimits": with_open_files(ulimits),
            "Tmpfs": tmpfs,
            "ReadonlyRootfs": read_only,
            "Sysctls": sysctls,
            "CapAdd": cap_add,
            "CapDrop": cap_drop,
            "Devices": nodes,
            "DeviceRequests": requests,
            "Privileged": privileged,
            "SecurityOpt": security_opt,
            "MaskedPaths": hidden_paths,
            "ReadonlyPaths": hidden_paths,
            "GroupAdd": group_add,
            "PidMode": (*pid == NameSpace::Host).then_some("host"),
        },
    })
}

/// Docker's own default for open files may be as low as 1,024, so the agent's takes its place.
fn with_open_files(ulimits: &BTreeMap<UlimitName, Ulimit>) -> Vec<Value> {
    let agents =
        getrlimit(Resource::RLIMIT_NOFILE).ok().filter(|_| !ulimits.contains_key("nofile"));
    let agents = agents.map(|(soft, hard)| json!({ "Name": "nofile", "Soft": soft, "Hard": hard }));
    let own = |(name, limit): (&UlimitName, &Ulimit)| json!({ "Name": name, "Soft": limit.soft.number(), "Hard": limit.hard.number() });
    ulimits.iter().map(own).chain(agents).collect()
}

fn gpu_request(GpuRequest { which, driver, capabilities, options }: &GpuRequest) -> Value {
    let (count, ids) = match which {
        GpuChoice::All => (-1, None),
        GpuChoice::Count(count) => (i64::from(*count), None),
        GpuChoice::Ids(ids) => (0, Some(ids)),
    };
    let all: Vec<_> = capabilities.iter().map(|it| it.as_str()).chain(["gpu"]).collect();
    // The outer list has alternatives.
    json!({ "Driver": driver, "Count": count, "DeviceIDs": ids, "Capabilities": [all], "Options": options })
}
