//! The part of Auto Scaling's API that is used.

use anyhow::{Context, ensure};
use serde::Deserialize;
use shared::base::text::quoted;
use shared::wire::provider::{HealthChecks, InstanceId};

use super::query::{AwsClient, AwsRequest};
use super::target::AwsService;
use super::xml::{List, Page, present};

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct AutoScalingGroup {
    auto_scaling_group_name: String,
    pub desired_capacity: u32,
    desired_capacity_type: Option<String>,
    pub min_size: u32,
    pub max_size: u32,
    pub instances: List<GroupInstance>,
    pub launch_configuration_name: Option<String>,
    pub launch_template: Option<TemplateChoice>,
    mixed_instances_policy: Option<MixedPolicy>,
    #[serde(default, rename = "TargetGroupARNs")]
    target_groups: List<String>,
    #[serde(default)]
    load_balancer_names: List<String>,
    #[serde(default)]
    suspended_processes: List<SuspendedProcess>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SuspendedProcess {
    process_name: String,
}

/// One marks an instance as unhealthy, and the other replaces it.
const HEALTH_PROCESSES: [&str; 2] = ["HealthCheck", "ReplaceUnhealthy"];

impl AutoScalingGroup {
    pub fn is_balanced(&self) -> bool {
        !(self.target_groups.items.is_empty() && self.load_balancer_names.items.is_empty())
    }

    pub fn health_checks(&self) -> HealthChecks {
        let mut suspended = self.suspended_processes.items.iter();
        if suspended.any(|it| HEALTH_PROCESSES.contains(&&*it.process_name)) {
            HealthChecks::Suspended
        } else {
            HealthChecks::Active
        }
    }

    pub fn mixed(&self) -> Option<&MixedTemplates> {
        self.mixed_instances_policy.as_ref()?.launch_template.as_ref()
    }

    fn counts_instances(&self) -> bool {
        let mut overrides = self.mixed().into_iter().flat_map(|mixed| &mixed.overrides.items);
        matches!(present(&self.desired_capacity_type), None | Some("units"))
            && overrides.all(|each| matches!(present(&each.weighted_capacity), None | Some("1")))
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct MixedPolicy {
    launch_template: Option<MixedTemplates>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct MixedTemplates {
    pub launch_template_specification: Option<TemplateChoice>,
    #[serde(default)]
    pub overrides: List<Override>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Override {
    /// Absent if types are chosen by their attributes.
    pub instance_type: Option<String>,
    pub launch_template_specification: Option<TemplateChoice>,
    weighted_capacity: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct TemplateChoice {
    pub launch_template_id: Option<String>,
    pub launch_template_name: Option<String>,
    /// A number, `$Latest`, or `$Default`, which it also is when absent.
    pub version: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct GroupInstance {
    pub instance_id: InstanceId,
    /// Absent in a group's own list.
    pub auto_scaling_group_name: Option<String>,
    lifecycle_state: String,
    pub instance_type: Option<String>,
    pub launch_configuration_name: Option<String>,
    pub launch_template: Option<TemplateChoice>,
}

/// What a lifecycle state means here.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MemberState {
    /// It counts towards the desired capacity.
    Counted,
    Standby,
    Warm,
    Detached,
    Terminating,
}

impl GroupInstance {
    pub fn state(&self) -> MemberState {
        let parts = self.lifecycle_state.split(':').collect::<Vec<_>>();
        match parts.as_slice() {
            ["Terminating" | "Terminated", ..] | ["Warmed", "Terminating" | "Terminated", ..] => {
                MemberState::Terminating
            }
            ["Warmed", ..] => MemberState::Warm,
            ["EnteringStandby" | "Standby", ..] => MemberState::Standby,
            ["Detaching" | "Detached", ..] => MemberState::Detached,
            // Also a state that AWS adds later: this is the reading that removes no host.
            _ => MemberState::Counted,
        }
    }
}

#[derive(Deserialize)]
struct GroupsAnswer {
    #[serde(rename = "DescribeAutoScalingGroupsResult")]
    result: Groups,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Groups {
    auto_scaling_groups: List<AutoScalingGroup>,
    next_token: Option<String>,
}

impl Page for GroupsAnswer {
    type Item = AutoScalingGroup;

    fn split(self) -> (Vec<AutoScalingGroup>, Option<String>) {
        (self.result.auto_scaling_groups.items, self.result.next_token)
    }
}

#[derive(Deserialize)]
struct MembersAnswer {
    #[serde(rename = "DescribeAutoScalingInstancesResult")]
    result: Members,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Members {
    auto_scaling_instances: List<GroupInstance>,
    next_token: Option<String>,
}

impl Page for MembersAnswer {
    type Item = GroupInstance;

    fn split(self) -> (Vec<GroupInstance>, Option<String>) {
        (self.result.auto_scaling_instances.items, self.result.next_token)
    }
}

fn request(action: &'static str) -> AwsRequest {
    AwsRequest::new(AwsService::AutoScaling, action)
}

pub async fn describe_group(
    client: &mut AwsClient,
    name: &str,
) -> anyhow::Result<AutoScalingGroup> {
    let ask = request("DescribeAutoScalingGroups").with("AutoScalingGroupNames.member.1", name);
    let groups = client.list::<GroupsAnswer>(ask).await?;
    let group = groups.into_iter().find(|group| group.auto_scaling_group_name == name);
    let group = group.with_context(|| {
        format!("there is no Auto Scaling group {} in {}", quoted(name), client.region())
    })?;
    ensure!(
        group.counts_instances(),
        "the Auto Scaling group {} counts its capacity in weights, CPUs or memory, and Tidewall \
         needs one that counts instances",
        quoted(name)
    );
    Ok(group)
}

/// The instance's place in whichever group has it.
pub async fn describe_member(
    client: &mut AwsClient,
    id: &InstanceId,
) -> anyhow::Result<Option<GroupInstance>> {
    let ask = request("DescribeAutoScalingInstances").with("InstanceIds.member.1", id);
    let members = client.list::<MembersAnswer>(ask).await?;
    Ok(members.into_iter().find(|member| member.instance_id == *id))
}

pub fn resize(group: &str, desired: u32) -> AwsRequest {
    request("SetDesiredCapacity")
        .with("AutoScalingGroupName", group)
        .with("DesiredCapacity", desired)
}

pub fn set_health_checks(group: &str, checks: HealthChecks) -> AwsRequest {
    let action = match checks {
        HealthChecks::Active => "ResumeProcesses",
        HealthChecks::Suspended => "SuspendProcesses",
    };
    request(action)
        .with("AutoScalingGroupName", group)
        .with_list("ScalingProcesses.member", &HEALTH_PROCESSES)
}

pub fn detach(group: &str, id: &InstanceId) -> AwsRequest {
    request("DetachInstances")
        .with("AutoScalingGroupName", group)
        .with("InstanceIds.member.1", id)
        .with("ShouldDecrementDesiredCapacity", false)
}

pub fn attach(group: &str, id: &InstanceId) -> AwsRequest {
    request("AttachInstances").with("AutoScalingGroupName", group).with("InstanceIds.member.1", id)
}

pub fn terminate(id: &InstanceId, shrink: bool) -> AwsRequest {
    request("TerminateInstanceInAutoScalingGroup")
        .with("InstanceId", id)
        .with("ShouldDecrementDesiredCapacity", shrink)
}
