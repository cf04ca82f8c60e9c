//! The checks that call other hosts: the coordinator, and from an edge the workers.

use shared::api::status::NodeMeshStatus;
use shared::wire::mesh::INTERFACE;
use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use shared::api::absence::OwnStatus;
use shared::base::text::{counted, joined};
use shared::base::units::{Period, Timestamp};
use shared::wire::ProblemCode;
use shared::wire::firewall::ReachRequest;
use shared::wire::node::NodeRole;
use tokio::net::TcpStream;
use tokio::time::timeout;
use transport::routes::coordinator::CheckReach;

use super::finding::{DoctorCheck, Finding, HostSetup, Level};
use crate::connection::Connection;
use crate::host::node_client;

const LARGEST_SKEW: Period = Period::seconds(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn examine(host: &HostSetup, config: Option<&Path>) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut own_name = None;
    if host.member.as_ref().is_some_and(|member| !member.is_removed) {
        let asked = SystemTime::now().into();
        match node_client::own_status(&host.agent).await {
            Ok(status) => {
                findings.push(skew(asked, status.time, SystemTime::now().into()));
                findings.extend(as_the_fleet_sees_it(&status, host.agent.port));
                let mut reached = upstreams(&status.upstreams).await;
                if status.roles.contains(&NodeRole::Worker) {
                    reached.extend(replica_ports(host, status.mesh.as_ref()).await);
                }
                findings.extend(with_tunnels(reached, status.mesh.as_ref(), host.agent.port));
                own_name = Some(status.name);
            }
            Err(problem) => findings.push(DoctorCheck::Reachability.problem(
                format_args!("this node cannot call the coordinator: {problem}"),
                match problem.code {
                    ProblemCode::Unavailable => {
                        "start the coordinator, or open its port to this host"
                    }
                    ProblemCode::Removed => "`tidewall leave`",
                    _ => "check the clock, then run `tidewall join` again with a fresh token",
                },
            )),
        }
    }
    // Whoever has a client's settings also hears of the other nodes.
    let Ok(connection) = Connection::open(config) else { return findings };
    match connection.status().await {
        Ok(status) => {
            let others = status.nodes.iter().filter(|node| Some(&node.name) != own_name.as_ref());
            findings.extend(others.clone().filter_map(|node| {
                let mesh = node.mesh.as_ref().filter(|it| !it.unreached.is_empty())?;
                Some(DoctorCheck::Reachability.warning(
                    format_args!(
                        "{} has no tunnel to {}",
                        node.name,
                        joined(&mesh.unreached, ", ")
                    ),
                    udp_advice(node.address.port()),
                ))
            }));
            findings.extend(others.filter_map(|node| {
                Some(DoctorCheck::Reachability.warning(
                    format_args!(
                        "the coordinator cannot reach {}: {}",
                        node.name,
                        node.problem.as_ref()?
                    ),
                    format_args!("run `tidewall doctor` on {}", node.name),
                ))
            }));
        }
        Err(problem) => findings.push(DoctorCheck::Reachability.problem(
            format_args!("the command line cannot call the coordinator: {problem}"),
            "start the coordinator, and check the client's settings",
        )),
    }
    findings
}

/// The coordinator read its clock at some time between `asked` and `answered`.
fn skew(asked: Timestamp, theirs: Timestamp, answered: Timestamp) -> Finding {
    if theirs + LARGEST_SKEW < asked || answered + LARGEST_SKEW < theirs {
        let message = format_args!("it is {answered} here, and {theirs} on the coordinator");
        return DoctorCheck::Clock
            .warning(message, "run systemd-timesyncd or chrony on both hosts");
    }
    DoctorCheck::Clock.ok(format_args!("the clock is within {LARGEST_SKEW} of the coordinator's"))
}

fn as_the_fleet_sees_it(status: &OwnStatus, port: u16) -> Vec<Finding> {
    let OwnStatus { name, state, problem, proxy_problem, .. } = status;
    let reached = match problem {
        None => DoctorCheck::Reachability
            .ok(format_args!("the coordinator and {name} reach each other; it is {state}")),
        Some(problem) => DoctorCheck::Reachability.problem(
            format_args!("the coordinator cannot reach this node: {problem}"),
            match &status.mesh {
                Some(mesh) if mesh.endpoint.is_none() => {
                    format!("start the agent, or let this host reach UDP {port} of the other nodes")
                }
                _ => format!("start the agent, or open port {port} to the coordinator"),
            },
        ),
    };
    let proxy = proxy_problem.iter().filter(|_| problem.is_none()).map(|problem| {
        let fix = "`journalctl -u tidewall-haproxy` has its output, and `ss -ltnp` shows who holds a port";
        DoctorCheck::Haproxy.problem(problem, fix)
    });
    proxy.chain([reached]).collect()
}

/// A tunnel that is down is the cause of what `reached` has found, and not the ports behind it.
fn with_tunnels(reached: Vec<Finding>, mesh: Option<&NodeMeshStatus>, port: u16) -> Vec<Finding> {
    let Some((mesh, wireguard)) = mesh.and_then(|it| Some((it, it.wireguard?))) else {
        return reached;
    };
    let (check, fix) = (DoctorCheck::Reachability, udp_advice(port));
    let lack = format!("this node has no tunnel to {}", joined(&mesh.unreached, ", "));
    let tunnels = if mesh.unreached.is_empty() {
        check.ok(format_args!("this node has {} ({wireguard})", counted(mesh.peer_count, "tunnel")))
    } else if reached.iter().any(|it| it.level == Level::Problem) {
        return vec![check.problem(lack, fix)];
    } else {
        check.warning(lack, fix)
    };
    [tunnels].into_iter().chain(reached).collect()
}

fn udp_advice(port: u16) -> String {
    format!("unless they are down, open UDP {port} between the nodes, also in any security group")
}

/// Listens on a free one, and has other nodes connect to it.
async fn replica_ports(host: &HostSetup, mesh: Option<&NodeMeshStatus>) -> Option<Finding> {
    let own = mesh.map_or(host.member.as_ref()?.address.ip(), |it| it.address.into());
    let range = host.agent.replica_port_range().ok()?;
    let listener =
        range.ports().rev().find_map(|port| std::net::TcpListener::bind((own, port)).ok())?;
    let request = ReachRequest { address: listener.local_addr().ok()? };
    let tries = node_client::execute(&host.agent, CheckReach::request(&request)).await.ok()?;
    let failed =
        tries.iter().filter_map(|it| Some(format!("{} ({})", it.from, it.problem.as_ref()?)));
    match joined(failed, ", ") {
        _ if tries.is_empty() => None,
        failed if failed.is_empty() => Some(DoctorCheck::Reachability.ok(format_args!(
            "this node's replica ports are open to {}",
            joined(tries.iter().map(|it| &it.from), ", ")
        ))),
        failed => Some(DoctorCheck::Reachability.problem(
            format_args!("a firewall keeps {failed} from this node's replica ports"),
            match mesh {
                Some(_) => format!("open TCP {range} on this host's interface {INTERFACE}, and UDP {} to the other nodes", host.agent.port),
                None => format!("open TCP {range} to the other nodes, on this host and in any security group"),
            },
        )),
    }
}

async fn upstreams(addresses: &[SocketAddr]) -> Vec<Finding> {
    let probe = async |address: &SocketAddr| {
        let connected = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
        let error = connected.unwrap_or_else(|elapsed| Err(elapsed.into())).err()?;
        Some(DoctorCheck::Reachability.problem(
            format_args!("this node's proxy cannot reach the replica at {address}: {error}"),
            "open that worker's replica ports to this host",
        ))
    };
    let mut findings: Vec<_> =
        join_all(addresses.iter().map(probe)).await.into_iter().flatten().collect();
    if findings.is_empty() && !addresses.is_empty() {
        let workers = counted(addresses.len(), "worker");
        findings.push(
            DoctorCheck::Reachability.ok(format_args!("this edge reaches replicas on {workers}")),
        );
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::super::finding::Level::{Ok, Warning};
    use super::*;

    #[test]
    fn a_slow_answer_is_no_skew() {
        let at = |second| Timestamp::default() + Period::seconds(second);
        for (theirs, expected) in [(90, Warning), (97, Ok), (119, Ok), (130, Warning)] {
            assert_eq!(skew(at(100), at(theirs), at(120)).level, expected, "{theirs}");
        }
    }
}
