//! Joins what Auto Scaling and EC2 say into an inventory.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::ensure;
use shared::spec::group::MAX_INSTANCES;
use shared::wire::provider::{Instance, InstanceId, InstanceState, Inventory};
use tokio::time::Instant;

use super::autoscaling::{self, GroupInstance, MemberState};
use super::ec2::{self, Machine, MachineState};
use super::launch::LaunchOptions;
use super::query::AwsClient;

/// EC2 shows a terminated instance for about an hour. One that it does not show at all is either
/// long gone or too new to have reached every replica of its records, and only time tells which.
const MISSING_GRACE: Duration = Duration::from_secs(5 * 60);

/// What the last refresh found, for each instance that it asked about.
#[derive(Default)]
pub struct LastSeen(BTreeMap<InstanceId, Seen>);

enum Seen {
    Listed { instance: Instance, missing_since: Option<Instant> },
    Terminated,
}

pub async fn inventory(
    client: &mut AwsClient,
    last_seen: &mut LastSeen,
    name: &str,
    known: &[InstanceId],
) -> anyhow::Result<Inventory> {
    // The group comes first, so that no instance in it is newer than the templates that judge it.
    let group = autoscaling::describe_group(client, name).await?;
    let members: BTreeMap<_, _> =
        group.instances.items.iter().map(|member| (&member.instance_id, member)).collect();
    let count = members.len();
    ensure!(count <= MAX_INSTANCES, "it has {count} instances, and the limit is {MAX_INSTANCES}");
    let ids = Vec::from_iter(members.keys().copied().chain(known).collect::<BTreeSet<_>>());
    let machines = ec2::describe_machines(client, &ids).await?;
    let options = LaunchOptions::of(client, &group).await?;

    let mut before = std::mem::take(&mut last_seen.0);
    let mut instances = Vec::new();
    for id in ids {
        let member = members.get(id).copied();
        let seen = observe(id, member, machines.get(id), &options, before.remove(id));
        if let Seen::Listed { instance, missing_since } = &seen
            && missing_since.is_none_or(|since| since.elapsed() < MISSING_GRACE)
        {
            instances.push(instance.clone());
        }
        last_seen.0.insert(id.clone(), seen);
    }
    let (min, max) = (Some(group.min_size), Some(group.max_size));
    Ok(Inventory {
        desired: group.desired_capacity,
        min,
        max,
        balanced: group.is_balanced(),
        health_checks: Some(group.health_checks()),
        instances,
    })
}

fn observe(
    id: &InstanceId,
    member: Option<&GroupInstance>,
    machine: Option<&Machine>,
    options: &LaunchOptions,
    before: Option<Seen>,
) -> Seen {
    let (before, missing_since) = match before {
        // No instance comes back from that, whatever a stale answer says.
        Some(Seen::Terminated) => return Seen::Terminated,
        Some(Seen::Listed { instance, missing_since }) => (Some(instance), missing_since),
        None => (None, None),
    };
    let state = match (machine.map(Machine::state), member.map(GroupInstance::state)) {
        (Some(MachineState::Terminated), _) => return Seen::Terminated,
        (Some(MachineState::ShuttingDown), _) | (_, Some(MemberState::Terminating)) => {
            InstanceState::Terminating
        }
        (_, Some(MemberState::Counted)) => InstanceState::Attached,
        (_, Some(MemberState::Standby | MemberState::Warm | MemberState::Detached))
        | (Some(MachineState::Exists), None) => InstanceState::Detached,
        (None, None) => before.as_ref().map_or(InstanceState::Detached, |before| before.state),
    };
    let (address, launched_at) = match (machine, &before) {
        (Some(machine), _) => (machine.address(), machine.launched_at()),
        (None, Some(before)) => (before.address, before.launched_at),
        (None, None) => (None, None),
    };
    let outdated = options.is_outdated(member, machine).or(before.map(|before| before.outdated));
    let outdated = outdated.unwrap_or(false);
    let missing = member.is_none() && machine.is_none();
    Seen::Listed {
        instance: Instance {
            id: id.clone(),
            name: None,
            address,
            state,
            launched_at,
            outdated,
            warm: member.is_some_and(|it| it.state() == MemberState::Warm),
        },
        missing_since: missing.then(|| missing_since.unwrap_or_else(Instant::now)),
    }
}
