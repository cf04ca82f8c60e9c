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

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    fn asked_for(keys: &str) -> Value {
        let file = kit::model::file(&format!("[service.web]\nimage = 'web:1'\n{keys}"));
        let container = file.services[0].run.container.as_ref().unwrap();
        super::request(&container.options.sandbox)["HostConfig"].take()
    }

    #[test]
    fn gpus_and_named_devices_are_requests_to_their_drivers() {
        let gpus = |count: i64| json!({ "Driver": null, "Count": count, "DeviceIDs": null, "Capabilities": [["gpu"]], "Options": {} });
        for (keys, request) in [
            ("gpus = 'all'", gpus(-1)),
            ("gpus = 2", gpus(2)),
            ("gpus = [{ capabilities = ['gpu'] }]", gpus(-1)),
            (
                "gpus = [{ driver = 'nvidia', device_ids = [0, '3'], capabilities = ['video'], options.a = 'b' }]",
                json!({ "Driver": "nvidia", "Count": 0, "DeviceIDs": ["0", "3"], "Capabilities": [["video", "gpu"]], "Options": { "a": "b" } }),
            ),
            (
                "devices = 'nvidia.com/gpu=0'",
                json!({ "Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=0"] }),
            ),
        ] {
            assert_eq!(asked_for(keys)["DeviceRequests"], json!([request]), "{keys}");
        }
    }

    #[test]
    fn a_device_has_its_own_path_and_every_permission_unless_it_says_otherwise() {
        let device = |at, may| json!({ "PathOnHost": "/dev/a", "PathInContainer": at, "CgroupPermissions": may });
        assert_eq!(
            asked_for(
                "devices = ['/dev/a', '/dev/a:r', { source = '/dev/a', target = '/b', permissions = 'rw' }]"
            )["Devices"],
            json!([device("/dev/a", "rwm"), device("/dev/a", "r"), device("/b", "rw")])
        );
    }

    #[test]
    fn a_container_is_unconfined_only_when_it_asks() {
        let rights = |keys| {
            let asked = asked_for(keys);
            json!(
                ["Privileged", "SecurityOpt", "MaskedPaths", "ReadonlyPaths"]
                    .map(|key| &asked[key])
            )
        };
        assert_eq!(rights(""), json!([false, [], null, null]));
        assert_eq!(
            rights(
                "privileged = true\nsecurity_opt = ['seccomp:unconfined', 'systempaths=unconfined']"
            ),
            json!([true, ["seccomp=unconfined"], [], []])
        );
    }
}
