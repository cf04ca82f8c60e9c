//! AWS's answers, for the states and faults that moto cannot produce.

use super::fake::{Reply, Seen};

fn answer(action: &str, content: &str) -> Reply {
    let document = format!(
        "<?xml version=\"1.0\"?>\n<{action}Response xmlns=\"urn:x\">{content}</{action}Response>"
    );
    Reply::new(200, document)
}

pub fn refusal(status: u16, code: &str, message: &str) -> Reply {
    let error = format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>");
    Reply::new(status, format!("<ErrorResponse>{error}</ErrorResponse>"))
}

pub fn ec2_refusal(status: u16, code: &str, message: &str) -> Reply {
    let error = format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>");
    Reply::new(status, format!("<Response><Errors>{error}</Errors></Response>"))
}

pub fn empty_page(action: &str, list: &str, token: &str) -> Reply {
    answer(
        action,
        &format!("<{action}Result><{list}/><NextToken>{token}</NextToken></{action}Result>"),
    )
}

pub fn member(id: &str, lifecycle: &str, more: &str) -> String {
    format!(
        "<member><InstanceId>{id}</InstanceId><LifecycleState>{lifecycle}</LifecycleState>\
         <AutoScalingGroupName>web</AutoScalingGroupName>{more}</member>"
    )
}

pub fn machine(id: &str, state: &str, more: &str) -> String {
    format!(
        "<item><instanceId>{id}</instanceId>\
         <instanceState><name>{state}</name></instanceState>{more}</item>"
    )
}

/// The group "web". Its templates are `lt-a` and `lt-b`, with default version 2 and latest 3.
#[derive(Clone, Default)]
pub struct Account {
    pub launches: String,
    pub members: Vec<String>,
    pub machines: Vec<String>,
}

impl Account {
    pub fn with_one_in_service() -> Self {
        let members = vec![member("i-1", "InService", "")];
        Self { members, machines: vec![machine("i-1", "running", "")], ..Self::default() }
    }

    /// Accepts every change, and makes none.
    pub fn answer(&self, seen: &Seen) -> Reply {
        let (action, launches) = (seen.action(), &self.launches);
        let (members, machines) = (self.members.concat(), self.machines.concat());
        let content = match action {
            "DescribeAutoScalingGroups" => format!(
                "<{action}Result><AutoScalingGroups><member>\
                 <AutoScalingGroupName>web</AutoScalingGroupName><MinSize>0</MinSize>\
                 <MaxSize>9</MaxSize><DesiredCapacity>1</DesiredCapacity>{launches}\
                 <Instances>{members}</Instances></member></AutoScalingGroups></{action}Result>"
            ),
            "DescribeAutoScalingInstances" => format!(
                "<{action}Result><AutoScalingInstances>{members}</AutoScalingInstances>\
                 </{action}Result>"
            ),
            "DescribeInstances" => format!(
                "<reservationSet><item><instancesSet>{machines}</instancesSet></item>\
                 </reservationSet>"
            ),
            "DescribeLaunchTemplates" => {
                format!("<launchTemplates>{}</launchTemplates>", ["a", "b"].map(template).concat())
            }
            _ => String::new(),
        };
        answer(action, &content)
    }
}

fn template(name: &str) -> String {
    format!(
        "<item><launchTemplateId>lt-{name}</launchTemplateId>\
         <launchTemplateName>{name}</launchTemplateName>\
         <defaultVersionNumber>2</defaultVersionNumber>\
         <latestVersionNumber>3</latestVersionNumber></item>"
    )
}
