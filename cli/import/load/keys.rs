//! The keys that a service can have. Compose refuses any other, so it is a slip of the hand.

use shared::base::text::{nearest, quoted};
use shared::fleet_file::FileError;

use super::node::Node;

/// Those of the Compose specification's schema.
#[rustfmt::skip]
const SERVICE_KEYS: [&str; 94] = [
    "annotations", "attach", "blkio_config", "build", "cap_add", "cap_drop", "cgroup",
    "cgroup_parent", "command", "configs", "container_name", "cpu_count", "cpu_percent",
    "cpu_period", "cpu_quota", "cpu_rt_period", "cpu_rt_runtime", "cpu_shares", "cpus", "cpuset",
    "credential_spec", "depends_on", "deploy", "develop", "device_cgroup_rules", "devices", "dns",
    "dns_opt", "dns_search", "domainname", "entrypoint", "env_file", "environment", "expose",
    "extends", "external_links", "extra_hosts", "gpus", "group_add", "healthcheck", "hostname",
    "image", "init", "ipc", "isolation", "label_file", "labels", "links", "logging", "mac_address",
    "mem_limit", "mem_reservation", "mem_swappiness", "memswap_limit", "models", "network_mode",
    "networks", "oom_kill_disable", "oom_score_adj", "pid", "pids_limit", "platform", "ports",
    "post_start", "pre_start", "pre_stop", "privileged", "profiles", "provider", "pull_policy",
    "pull_refresh_after", "read_only", "restart", "runtime", "scale", "secrets", "security_opt",
    "shm_size", "stdin_open", "stop_grace_period", "stop_signal", "storage_opt", "sysctls", "tmpfs",
    "tty", "ulimits", "use_api_socket", "user", "userns_mode", "uts", "volumes", "volumes_from",
    "volume_driver", "working_dir",
];

pub fn refuse_misspelt(service: &Node) -> Result<(), FileError> {
    let is_known = |key: &str| SERVICE_KEYS.contains(&key) || key.starts_with("x-");
    // One that is near none may be from a later Compose, and is only noted.
    for (key, node) in service.entries().iter().filter(|(key, _)| !is_known(key)) {
        if let Some(meant) = nearest(key, SERVICE_KEYS) {
            let (key, meant) = (quoted(key), quoted(meant));
            return Err(node
                .error(format_args!("a Compose service has no key {key}; did you mean {meant}?")));
        }
    }
    Ok(())
}
