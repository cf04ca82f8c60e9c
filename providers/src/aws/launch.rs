//! What a group would launch today, and whether an instance differs from that.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::Context;
use shared::base::text::quoted;

use super::autoscaling::{AutoScalingGroup, GroupInstance, TemplateChoice};
use super::ec2::{self, Machine, TemplateKey};
use super::query::AwsClient;
use super::xml::present;

#[derive(Debug, Clone, PartialEq, Eq)]
enum LaunchSource {
    Configuration(String),
    Template { id: String, version: u64 },
}

/// One way in which the group launches instances.
struct LaunchOption {
    source: LaunchSource,
    /// `None` if the group does not name the type.
    instance_type: Option<String>,
}

pub struct LaunchOptions(Vec<LaunchOption>);

impl LaunchOptions {
    pub async fn of(client: &mut AwsClient, group: &AutoScalingGroup) -> anyhow::Result<Self> {
        let mut options = Vec::new();
        let mut templates = BTreeMap::new();
        for (choice, instance_type) in template_choices(group) {
            let key = present(&choice.launch_template_id)
                .map(TemplateKey::Id)
                .or(present(&choice.launch_template_name).map(TemplateKey::Name))
                .context("the group's launch template has neither an id nor a name")?;
            let template = match templates.entry(key) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let (TemplateKey::Id(shown) | TemplateKey::Name(shown)) = key;
                    let missing = || format!("there is no launch template {}", quoted(shown));
                    entry.insert(ec2::describe_template(client, key).await?.with_context(missing)?)
                }
            };
            let version = match present(&choice.version) {
                None | Some("$Default") => template.default_version_number,
                Some("$Latest") => template.latest_version_number,
                Some(pinned) => pinned.parse().with_context(|| {
                    format!("{} is not a launch template version", quoted(pinned))
                })?,
            };
            let source =
                LaunchSource::Template { id: template.launch_template_id.clone(), version };
            options.push(LaunchOption { source, instance_type: instance_type.map(str::to_owned) });
        }
        if options.is_empty()
            && let Some(name) = present(&group.launch_configuration_name)
        {
            let source = LaunchSource::Configuration(name.to_owned());
            options.push(LaunchOption { source, instance_type: None });
        }
        Ok(Self(options))
    }

    /// `None` if there is nothing to judge by.
    pub fn is_outdated(
        &self,
        member: Option<&GroupInstance>,
        machine: Option<&Machine>,
    ) -> Option<bool> {
        if self.0.is_empty() {
            return None;
        }
        let Some(source) = member.and_then(recorded_source).or(machine.and_then(tagged_source))
        else {
            // A template without a version number may be the right one. Nothing at all means that
            // it was launched by hand, or from a configuration that AWS no longer links it to.
            let has_template = member.is_some_and(|member| template_id(member).is_some());
            return (machine.is_some() && !has_template).then_some(true);
        };
        let instance_type = member
            .and_then(|member| present(&member.instance_type))
            .or(machine.and_then(|machine| present(&machine.instance_type)));
        let fits = |option: &LaunchOption| {
            let types = option.instance_type.as_deref().zip(instance_type);
            option.source == source && types.is_none_or(|(wanted, found)| wanted == found)
        };
        Some(!self.0.iter().any(fits))
    }
}

/// Each template that the group launches from, and the instance type that it is for.
fn template_choices(group: &AutoScalingGroup) -> Vec<(&TemplateChoice, Option<&str>)> {
    let mixed = group.mixed();
    let base = mixed
        .and_then(|mixed| mixed.launch_template_specification.as_ref())
        .or(group.launch_template.as_ref());
    let overrides = mixed.map_or(&[][..], |mixed| &mixed.overrides.items);
    if overrides.is_empty() {
        return base.map(|base| (base, None)).into_iter().collect();
    }
    let choices = overrides.iter().filter_map(|each| {
        Some((each.launch_template_specification.as_ref().or(base)?, present(&each.instance_type)))
    });
    choices.collect()
}

fn template_id(member: &GroupInstance) -> Option<&str> {
    present(&member.launch_template.as_ref()?.launch_template_id)
}

fn recorded_source(member: &GroupInstance) -> Option<LaunchSource> {
    let Some(id) = template_id(member) else {
        return Some(LaunchSource::Configuration(
            present(&member.launch_configuration_name)?.to_owned(),
        ));
    };
    let version = present(&member.launch_template.as_ref()?.version)?.parse().ok()?;
    Some(LaunchSource::Template { id: id.to_owned(), version })
}

/// EC2's own tags outlast a detachment, which Auto Scaling's record does not.
fn tagged_source(machine: &Machine) -> Option<LaunchSource> {
    let id = machine.tag("aws:ec2launchtemplate:id")?.to_owned();
    let version = machine.tag("aws:ec2launchtemplate:version")?.parse().ok()?;
    Some(LaunchSource::Template { id, version })
}
