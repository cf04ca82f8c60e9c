//! The part of EC2's API that is used.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::Deserialize;
use shared::base::units::Timestamp;
use shared::wire::provider::InstanceId;

use super::query::{AwsClient, AwsRequest};
use super::target::AwsService;
use super::xml::{List, Page, present};

/// EC2's limit on the filter values of one call.
const IDS_PER_CALL: usize = 200;
const INSTANCES_PER_PAGE: usize = 100;

/// An instance as EC2 has it.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Machine {
    instance_id: InstanceId,
    instance_state: Ec2State,
    pub instance_type: Option<String>,
    instance_lifecycle: Option<String>,
    root_device_type: Option<String>,
    private_ip_address: Option<String>,
    ipv6_address: Option<String>,
    launch_time: Option<String>,
    #[serde(default)]
    tag_set: List<Tag>,
}

#[derive(Debug, Deserialize)]
struct Ec2State {
    name: String,
}

#[derive(Debug, Deserialize)]
struct Tag {
    key: String,
    value: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MachineState {
    /// Also while it is stopped.
    Exists,
    ShuttingDown,
    Terminated,
}

impl Machine {
    pub fn state(&self) -> MachineState {
        match self.instance_state.name.as_str() {
            "shutting-down" => MachineState::ShuttingDown,
            "terminated" => MachineState::Terminated,
            _ => MachineState::Exists,
        }
    }

    pub fn address(&self) -> Option<IpAddr> {
        present(&self.private_ip_address).or(present(&self.ipv6_address))?.parse().ok()
    }

    pub fn launched_at(&self) -> Option<Timestamp> {
        present(&self.launch_time)?.parse().ok()
    }

    /// Spot instances and those without an EBS root have no such setting.
    pub fn has_shutdown_behaviour(&self) -> bool {
        present(&self.instance_lifecycle) != Some("spot")
            && present(&self.root_device_type) != Some("instance-store")
    }

    pub fn tag(&self, key: &str) -> Option<&str> {
        present(&self.tag_set.items.iter().find(|tag| tag.key == key)?.value)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reservations {
    reservation_set: List<Reservation>,
    next_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reservation {
    instances_set: List<Machine>,
}

impl Page for Reservations {
    type Item = Machine;

    fn split(self) -> (Vec<Machine>, Option<String>) {
        let reservations = self.reservation_set.items.into_iter();
        (reservations.flat_map(|each| each.instances_set.items).collect(), self.next_token)
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LaunchTemplate {
    pub launch_template_id: String,
    pub launch_template_name: String,
    pub default_version_number: u64,
    pub latest_version_number: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Templates {
    launch_templates: List<LaunchTemplate>,
    next_token: Option<String>,
}

impl Page for Templates {
    type Item = LaunchTemplate;

    fn split(self) -> (Vec<LaunchTemplate>, Option<String>) {
        (self.launch_templates.items, self.next_token)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TemplateKey<'a> {
    Id(&'a str),
    Name(&'a str),
}

fn request(action: &'static str) -> AwsRequest {
    AwsRequest::new(AwsService::Ec2, action)
}

/// Leaves out those that EC2 does not know, or not yet.
pub async fn describe_machines(
    client: &mut AwsClient,
    ids: &[&InstanceId],
) -> anyhow::Result<BTreeMap<InstanceId, Machine>> {
    let mut machines = BTreeMap::new();
    for batch in ids.chunks(IDS_PER_CALL) {
        // A filter, because with a list of ids a single unknown one fails the call.
        let ask = request("DescribeInstances")
            .with("Filter.1.Name", "instance-id")
            .with_list("Filter.1.Value", batch)
            .with("MaxResults", INSTANCES_PER_PAGE);
        for machine in client.list::<Reservations>(ask).await? {
            machines.insert(machine.instance_id.clone(), machine);
        }
    }
    Ok(machines)
}

pub async fn describe_template(
    client: &mut AwsClient,
    key: TemplateKey<'_>,
) -> anyhow::Result<Option<LaunchTemplate>> {
    let ask = match key {
        TemplateKey::Id(id) => request("DescribeLaunchTemplates").with("LaunchTemplateId.1", id),
        TemplateKey::Name(name) => {
            request("DescribeLaunchTemplates").with("LaunchTemplateName.1", name)
        }
    };
    Ok(client.list::<Templates>(ask).await?.into_iter().find(|template| {
        key == TemplateKey::Id(&template.launch_template_id)
            || key == TemplateKey::Name(&template.launch_template_name)
    }))
}

pub fn terminate_on_shutdown(id: &InstanceId) -> AwsRequest {
    request("ModifyInstanceAttribute")
        .with("InstanceId", id)
        .with("Attribute", "instanceInitiatedShutdownBehavior")
        .with("Value", "terminate")
}

pub fn terminate(id: &InstanceId) -> AwsRequest {
    request("TerminateInstances").with("InstanceId.1", id)
}
