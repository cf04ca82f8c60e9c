//! The checks that need no other host.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::time::SystemTime;

use agent::proxy::Haproxy;
use files::disk::lock_holder;
use shared::base::units::{Period, Timestamp};
use shared::wire::node::NodeRole;
use transport::pki::certificate::Certified;
use transport::pki::site_certificate;

use super::finding::{DoctorCheck, Finding, HostSetup};
use crate::host::systemd;

const MIB: u64 = 1 << 20;

pub fn examine(host: &HostSetup) -> Vec<Finding> {
    let mut findings = vec![haproxy(host), cgroups(host)];
    findings.extend(daemons(host));
    findings.extend(ports(host));
    findings.extend(time_service());
    let coordinator = host.coordinator.as_ref().map(|settings| settings.state_dir.as_path());
    findings.extend([&*host.agent.state_dir].into_iter().chain(coordinator).filter_map(disk));
    findings.extend(certificates(host));
    findings
}

fn daemons(host: &HostSetup) -> Vec<Finding> {
    let check = DoctorCheck::Daemons;
    let daemon = |name: &str, unit: &str, dir: &Path| match lock_holder(dir) {
        None => check.problem(
            format_args!("the {name} is not running"),
            format_args!("`systemctl start {unit}`; `journalctl -u {unit}` says why it stopped"),
        ),
        Some(_) if systemd::is_active(unit) && !systemd::is_enabled(unit) => check.warning(
            format_args!("the {name} will not start at boot"),
            format_args!("`systemctl enable {unit}`"),
        ),
        Some(pid) => check.ok(format_args!("the {name} is running, as process {pid}")),
    };
    let mut findings = vec![match &host.member {
        None => check.ok("this host is no node"),
        Some(member) if member.is_removed => {
            check.problem("this node was removed from its fleet", "`tidewall leave`")
        }
        Some(_) => daemon("agent", systemd::AGENT, &host.agent.state_dir),
    }];
    findings.extend(
        host.coordinator
            .iter()
            .map(|it| daemon("coordinator", systemd::COORDINATOR, &it.state_dir)),
    );
    if systemd::is_active(systemd::AGENT) && !systemd::is_active(systemd::HANDOVER) {
        findings.push(check.warning(
            "a shutdown would not hand this node's replicas over",
            format_args!("`systemctl enable --now {}`", systemd::HANDOVER),
        ));
    }
    findings
}

fn is_edge(host: &HostSetup) -> bool {
    host.member.as_ref().is_some_and(|member| member.roles.contains(&NodeRole::Edge))
}

fn haproxy(host: &HostSetup) -> Finding {
    let fix = "install HAProxy 2.6 or later, or set `haproxy` in the agent's settings to its path";
    match Haproxy::locate(host.agent.haproxy.as_deref()) {
        Ok(found) => DoctorCheck::Haproxy
            .ok(format_args!("{} is a supported version", found.path().display())),
        Err(error) if is_edge(host) => DoctorCheck::Haproxy.problem(format!("{error:#}"), fix),
        Err(error) => DoctorCheck::Haproxy.warning(format!("{error:#}"), fix),
    }
}

fn cgroups(host: &HostSetup) -> Finding {
    let unenforced = agent::unenforced_limits(&host.agent);
    match unenforced.values().next() {
        None => DoctorCheck::Cgroups.ok("limits on CPU, memory and processes can be enforced"),
        Some(why) => DoctorCheck::Cgroups.warning(
            format_args!("limits on {} cannot be enforced: {why}", shared::base::text::joined(unenforced.keys(), ", ")),
            "boot with cgroups v2 and none of its controllers disabled; in a container, have them delegated",
        ),
    }
}

fn ports(host: &HostSetup) -> Vec<Finding> {
    let (check, settings) = (DoctorCheck::Ports, &host.agent);
    let anywhere = |port| SocketAddr::from((Ipv4Addr::UNSPECIFIED, port));
    let mut needed = Vec::new();
    if lock_holder(&settings.state_dir).is_none() {
        needed.push((
            "the agent",
            host.member.as_ref().map_or(anywhere(settings.port), |it| it.address),
        ));
    }
    if let Some(it) = host.coordinator.as_ref().filter(|it| lock_holder(&it.state_dir).is_none()) {
        needed.push(("the coordinator", SocketAddr::new(it.address, it.port)));
    }
    let taken = |(who, address): (&str, SocketAddr)| {
        let error = TcpListener::bind(address).err()?;
        Some(check.problem(
            format_args!("{who} cannot listen on {address}: {error}"),
            format_args!(
                "give this host that address, and stop what `ss -ltnp sport = {}` shows",
                address.port()
            ),
        ))
    };
    let mut findings: Vec<_> = needed.into_iter().filter_map(taken).collect();
    // Once it has joined, the fleet says where its proxy listens, and whether it can.
    let http = settings.http.map_or(anywhere(80), |listen| listen.0);
    if host.member.is_none()
        && TcpListener::bind(http).is_err_and(|it| it.kind() == std::io::ErrorKind::AddrInUse)
    {
        findings.push(check.warning(
            format_args!("{http} is taken, and an edge's proxy listens there by default"),
            format_args!(
                "if this host is to be an edge, stop what `ss -ltnp sport = {}` shows",
                http.port()
            ),
        ));
    }

    let own = settings.replica_ports.map_or(20_000..=29_999, |range| range.ports());
    let ephemeral =
        fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let ephemeral: Vec<u16> =
        ephemeral.split_whitespace().filter_map(|it| it.parse().ok()).collect();
    if let [first, last] = ephemeral[..]
        && first <= *own.end()
        && *own.start() <= last
    {
        findings.push(check.warning(
            format_args!(
                "outgoing connections use the ports {first}-{last}, and may take a replica's"
            ),
            "keep the agent's `replica_ports` and the sysctl net.ipv4.ip_local_port_range apart",
        ));
    }
    if findings.is_empty() {
        findings.push(check.ok("no port that the daemons need is taken"));
    }
    findings
}

fn time_service() -> Option<Finding> {
    match &*systemd::answer_of("timedatectl", &["show", "--property=NTPSynchronized", "--value"]) {
        "yes" => Some(DoctorCheck::Clock.ok("the clock is synchronised")),
        "no" => Some(DoctorCheck::Clock.warning(
            "nothing keeps the clock right, and certificates depend on it",
            "install systemd-timesyncd or chrony",
        )),
        _ => None,
    }
}

fn disk(dir: &Path) -> Option<Finding> {
    let disk = dir.ancestors().find_map(|dir| nix::sys::statvfs::statvfs(dir).ok())?;
    let free = disk.blocks_available() * disk.fragment_size();
    // Some file systems count no inodes.
    let inodes = (disk.files() > 0).then_some(disk.files_available());
    Some(judge_disk(dir, free, inodes))
}

fn judge_disk(dir: &Path, free: u64, inodes: Option<u64>) -> Finding {
    let dir = dir.display();
    let message = match inodes.filter(|inodes| *inodes < 10_000) {
        Some(inodes) => {
            format!("{dir} has {} MiB free, and room for {inodes} more files", free / MIB)
        }
        None => format!("{dir} has {} MiB free", free / MIB),
    };
    let fix =
        "free some space or grow the disk; `tidewall volume ls` shows volumes that are unused";
    match (free / MIB, inodes.unwrap_or(u64::MAX)) {
        (..128, _) | (_, ..1000) => DoctorCheck::Disk.problem(message, fix),
        (..1024, _) | (_, ..10_000) => DoctorCheck::Disk.warning(message, fix),
        _ => DoctorCheck::Disk.ok(message),
    }
}

fn certificates(host: &HostSetup) -> Vec<Finding> {
    let judge = |what: &str, pem: &str, fix: &str| {
        let read =
            || anyhow::Ok((site_certificate::validity(pem)?, Certified::of_pem(pem)?.life()));
        match read() {
            // It should have been renewed after a third of its life.
            Ok((validity, life)) => {
                judge_validity(what, validity, SystemTime::now().into(), (life / 2).into(), fix)
            }
            Err(error) => {
                DoctorCheck::Certificates.problem(format!("{what} is unreadable: {error:#}"), fix)
            }
        }
    };
    let own = host.member.iter().map(|member| {
        let fix = "run `tidewall join` again with a fresh token; its replicas run on";
        judge("the node's certificate", &member.credential.certificate, fix)
    });
    let admin = host.coordinator.iter().filter_map(|settings| {
        let pem = fs::read_to_string(settings.state_dir.join("admin.pem")).ok()?;
        Some(judge(
            "the administrator's certificate",
            &pem,
            "restart the coordinator, which renews it",
        ))
    });
    own.chain(admin).collect()
}

fn judge_validity(
    what: &str,
    (from, until): (Timestamp, Timestamp),
    now: Timestamp,
    notice: Period,
    fix: &str,
) -> Finding {
    let check = DoctorCheck::Certificates;
    if now < from {
        check.problem(format_args!("{what} is not valid before {from}"), "set this host's clock")
    } else if until < now {
        check.problem(format_args!("{what} expired at {until}"), fix)
    } else if until < now + notice {
        check.warning(
            format_args!("{what} has not been renewed, and expires at {until}"),
            "see that the daemons run and reach each other; their journals say why it fails",
        )
    } else {
        check.ok(format_args!("{what} is valid until {until}"))
    }
}

#[cfg(test)]
mod tests {
    use super::super::finding::Level::{Ok, Problem, Warning};
    use super::*;

    #[test]
    fn a_disk_is_judged_by_its_bytes_and_its_inodes() {
        for (mib, inodes, expected) in [
            (5000, None, Ok),
            (5000, Some(50_000), Ok),
            (500, Some(50_000), Warning),
            (5000, Some(5000), Warning),
            (100, None, Problem),
            (5000, Some(3), Problem),
        ] {
            assert_eq!(
                judge_disk("/".as_ref(), mib * MIB, inodes).level,
                expected,
                "{mib} {inodes:?}"
            );
        }
    }

    #[test]
    fn a_certificate_is_judged_at_both_ends() {
        let at = |second| Timestamp::default() + Period::seconds(second);
        for (now, expected) in [(5, Problem), (50, Ok), (95, Warning), (101, Problem)] {
            let finding =
                judge_validity("it", (at(10), at(100)), at(now), Period::seconds(10), "fix");
            assert_eq!(finding.level, expected, "{now}");
        }
    }
}
