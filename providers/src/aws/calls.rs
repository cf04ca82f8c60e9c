//! Carries out a call. Every attempt starts with a look at how things stand, so that neither a
//! repeated call nor a retry does anything twice.

use anyhow::{bail, ensure};
use shared::base::text::quoted;
use shared::wire::provider::{Call, HealthChecks, InstanceId};

use super::autoscaling::{self, GroupInstance, MemberState};
use super::ec2::{self, Machine, MachineState};
use super::failure::{AwsCause, AwsFailure, Retries};
use super::query::{AwsClient, AwsRequest};
use super::terminations::{SETTLING_TIME, TerminationOutcome, Terminations};
use super::xml::present;

enum CallStep<'a> {
    Done,
    /// A request that does no harm if it arrives twice.
    Send(AwsRequest),
    TerminateMember {
        id: &'a InstanceId,
        shrink: bool,
    },
}

pub async fn carry_out(
    client: &mut AwsClient,
    terminations: &mut Terminations,
    group: &str,
    call: &Call,
) -> anyhow::Result<()> {
    let mut retries = Retries::default();
    let mut last_failure = String::new();
    loop {
        let sent = match next_step(client, group, call).await? {
            CallStep::Done => Ok(()),
            CallStep::Send(request) => client.change(&request).await,
            CallStep::TerminateMember { id, shrink } => match terminations.recent(id) {
                Some(TerminationOutcome::Accepted) => Ok(()),
                Some(TerminationOutcome::Unknown) if shrink => bail!(
                    "{last_failure}the last request to terminate {id} may yet take effect, so it \
                     is not repeated within {} s",
                    SETTLING_TIME.as_secs()
                ),
                Some(TerminationOutcome::Unknown) | None => {
                    terminate_member(client, terminations, id, shrink).await
                }
            },
        };
        let Err(failure) = sent else { return Ok(()) };
        last_failure = format!("{failure}; ");
        retries.wait_after(failure).await?;
    }
}

async fn terminate_member(
    client: &mut AwsClient,
    terminations: &mut Terminations,
    id: &InstanceId,
    shrink: bool,
) -> Result<(), AwsFailure> {
    let in_doubt_already = terminations.recent(id).is_some();
    // Noted first, because the caller may drop this future while the request is on its way.
    terminations.note(id, TerminationOutcome::Unknown);
    let sent = client.change(&autoscaling::terminate(id, shrink)).await;
    match &sent {
        Ok(()) => terminations.note(id, TerminationOutcome::Accepted),
        Err(failure) if failure.cause == AwsCause::InDoubt || in_doubt_already => {}
        Err(_) => terminations.forget(id),
    }
    sent
}

async fn next_step<'a>(
    client: &mut AwsClient,
    group: &str,
    call: &'a Call,
) -> anyhow::Result<CallStep<'a>> {
    use MemberState::{Counted, Detached, Standby, Terminating, Warm};

    Ok(match call {
        Call::SuspendHealthChecks => {
            CallStep::Send(autoscaling::set_health_checks(group, HealthChecks::Suspended))
        }
        Call::ResumeHealthChecks => {
            CallStep::Send(autoscaling::set_health_checks(group, HealthChecks::Active))
        }
        Call::Resize { desired } => resize(client, group, *desired).await?,
        Call::Detach { instance: id } => match locate(client, group, id).await?.state {
            Some(Counted) => CallStep::Send(autoscaling::detach(group, id)),
            Some(Standby | Warm | Detached | Terminating) | None => CallStep::Done,
        },
        Call::Attach { instance: id } => {
            let GroupMembership { state, machine } = locate(client, group, id).await?;
            match state {
                Some(Counted) => CallStep::Done,
                Some(Standby) => bail!("{id} is on standby: return it to service in AWS"),
                Some(Warm) => bail!("{id} is in the group's warm pool"),
                Some(Detached) => bail!("{id} is still being detached"),
                Some(Terminating) => bail!("{id} has been terminated"),
                None if machine.is_none() => bail!("EC2 has no instance {id}"),
                None => CallStep::Send(autoscaling::attach(group, id)),
            }
        }
        Call::PreDrain { instance: id } => {
            let GroupMembership { state, machine } = locate(client, group, id).await?;
            let settable = machine.is_some_and(|machine| machine.has_shutdown_behaviour());
            if settable && state != Some(Terminating) {
                CallStep::Send(ec2::terminate_on_shutdown(id))
            } else {
                CallStep::Done
            }
        }
        Call::Terminate { instance: id, shrink } => {
            let GroupMembership { state, machine } = locate(client, group, id).await?;
            match state {
                Some(Counted) => CallStep::TerminateMember { id, shrink: *shrink },
                Some(Standby) => CallStep::TerminateMember { id, shrink: false },
                Some(Terminating) => CallStep::Done,
                None if machine.is_none() => CallStep::Done,
                Some(Warm | Detached) | None => CallStep::Send(ec2::terminate(id)),
            }
        }
    })
}

async fn resize(
    client: &mut AwsClient,
    name: &str,
    desired: u32,
) -> anyhow::Result<CallStep<'static>> {
    let group = autoscaling::describe_group(client, name).await?;
    if desired == group.desired_capacity {
        return Ok(CallStep::Done);
    }
    // Below that number, AWS would pick instances itself and terminate them undrained.
    let members = group.instances.items.iter();
    let attached = members.filter(|member| member.state() == MemberState::Counted).count();
    ensure!(
        desired > group.desired_capacity || desired as usize >= attached,
        "{desired} is fewer than the {attached} instances that are attached"
    );
    Ok(CallStep::Send(autoscaling::resize(name, desired)))
}

struct GroupMembership {
    /// `None` if it is in no group, and is not known to be ending.
    state: Option<MemberState>,
    machine: Option<Machine>,
}

/// Fails for an instance of another group.
async fn locate(
    client: &mut AwsClient,
    group: &str,
    id: &InstanceId,
) -> anyhow::Result<GroupMembership> {
    let member = autoscaling::describe_member(client, id).await?;
    let machine = ec2::describe_machines(client, &[id]).await?.remove(id);

    let listed_in = member.as_ref().and_then(|member| present(&member.auto_scaling_group_name));
    let tagged = machine.as_ref().and_then(|machine| machine.tag("aws:autoscaling:groupName"));
    if let Some(owner) = listed_in.or(tagged).filter(|owner| *owner != group) {
        bail!("{id} belongs to the Auto Scaling group {}, not {}", quoted(owner), quoted(group));
    }
    let ending = machine.as_ref().is_some_and(|machine| machine.state() != MachineState::Exists);
    let state = if ending {
        Some(MemberState::Terminating)
    } else {
        member.as_ref().map(GroupInstance::state)
    };
    Ok(GroupMembership { state, machine })
}
