//! `tidewall leave`: undoes a join.

use std::collections::BTreeSet;
use std::path::PathBuf;

use agent::JoinedNode;
use clap::Args;
use serde_json::json;
use shared::api::absence::{Goal, Progress};
use shared::api::plan::fleet_label;
use shared::base::text::{joined, printable};
use shared::base::units::Period;
use shared::wire::ProblemCode;

use super::handover::follow_to;
use super::node_client::own_status;
use super::settings_file::{self, SettingsFile};
use super::{node_client, systemd};
use crate::failure::Failure;
use crate::output::Output;
use crate::output::plan::fleet_line;
use crate::prompt::confirm;

const BY_HAND: &str = "the fleet still lists this node; remove it with `tidewall node rm`";

#[derive(Args)]
pub struct LeaveFlags {
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// Stop after the plan
    #[arg(long)]
    dry_run: bool,
    /// Hand over what can be, and stop the rest; also if the coordinator does not answer
    #[arg(long)]
    force: bool,
    /// How long to wait for the handover
    #[arg(long, value_name = "TIME", default_value = "15m")]
    wait: Period,
}

fn blocked<'a>(blockers: impl IntoIterator<Item = &'a String>) -> Failure {
    Failure::new("blocked", format_args!("this host cannot leave: {}", joined(blockers, "; ")))
        .with_details("--force stops whatever cannot be handed over.".into())
}

pub async fn run(flags: &LeaveFlags, output: Output) -> Result<(), Failure> {
    let _host = systemd::take_host("leave")?;
    let file = SettingsFile::open(settings_file::AGENT)?;
    let settings: agent::Settings = file.parse()?;
    let member = JoinedNode::load(&settings)?;
    let mut warnings = Vec::new();
    let plan = match &member {
        Some(member) => plan(member, &settings, flags.force, &mut warnings).await?,
        None => None,
    };
    let Progress { mut steps, blockers, .. } = plan.clone().unwrap_or_default();
    let mut fleet_name = None;
    if let Some(member) = &member {
        if plan.is_some() {
            fleet_name = own_status(&settings).await.ok().and_then(|it| it.fleet_name);
        }
        output.say(fleet_line(&fleet_label(member.fleet(), fleet_name.as_ref())));
        steps.push(
            "stop all that Tidewall runs here as a node, and delete the node's identity".into(),
        );
    }
    for step in &steps {
        output.say(format_args!("  {}", printable(step)));
    }
    let mut document = json!({ "fleet": member.as_ref().map(JoinedNode::fleet), "fleet_name": fleet_name, "steps": steps, "blockers": blockers, "warnings": warnings, "kept_volumes": null });
    if !blockers.is_empty() && !flags.force {
        return Err(blocked(&blockers).within(document));
    }
    for text in blockers.iter().chain(&warnings) {
        warn(text, output);
    }
    if flags.dry_run {
        output.document(&document);
        return Ok(());
    } else if !flags.yes && member.is_some() {
        confirm("Leave the fleet?", output)?;
    }

    let show_wait = |line: &str| output.say(line);
    let follow = async |goal| follow_to(&settings, goal, Some(flags.wait), |_| {}, show_wait).await;
    if plan.is_some() && flags.force {
        // Whatever comes of it, the host is to go.
        let _ = follow(Goal::Away).await;
    } else if plan.is_some() {
        let blockers = follow(Goal::Leave { dry_run: false }).await?;
        if !blockers.is_empty() {
            document["blockers"] = json!(blockers);
            return Err(blocked(&blockers).within(document));
        }
    }
    systemd::systemctl(&["disable", "--now", systemd::AGENT, systemd::HANDOVER])?;
    // An agent that has heard of its removal fails when it is started again.
    let _ = systemd::systemctl(&["reset-failed", systemd::AGENT]);
    agent::stop_workloads(&settings.state_dir).await;
    if plan.is_some()
        && flags.force
        && !follow(Goal::Abandon).await.as_ref().is_ok_and(BTreeSet::is_empty)
    {
        warnings.push(BY_HAND.into());
        warn(BY_HAND, output);
    }

    let kept = erase(file, &settings, member.is_some(), output)?;
    (document["warnings"], document["kept_volumes"]) = (json!(warnings), json!(kept));
    output.document(&document);
    Ok(())
}

fn warn(text: &str, output: Output) {
    output.say(format_args!("warning: {}", printable(text)));
}

/// What the coordinator would do. `None` if the host is to go without a handover.
async fn plan(
    member: &JoinedNode,
    settings: &agent::Settings,
    force: bool,
    warnings: &mut Vec<String>,
) -> Result<Option<Progress>, Failure> {
    // A clone must not speak for the node that it was copied from.
    if !transport::http::address::is_own(member.address.ip()) {
        if member.is_removed || force {
            return Ok(None);
        }
        let message = format_args!(
            "this host does not have the address of its node, {}, so it cannot hand anything over",
            member.address.ip()
        );
        return Err(Failure::new("blocked", message).with_details(
            "If it is that node, run `tidewall readdress`. For a clone, pass --force.".into(),
        ));
    }
    match node_client::step_absence(settings, Goal::Leave { dry_run: true }).await {
        Ok(plan) => Ok(Some(plan)),
        Err(problem) if problem.code == ProblemCode::Removed => Ok(None),
        Err(problem) if force => {
            warnings.push(format!("{problem}; {BY_HAND}"));
            Ok(None)
        }
        Err(problem) => {
            Err(Failure::from(problem).with_details("--force leaves without a handover.".into()))
        }
    }
}

/// Takes the node's firewall, state and settings off the host. Returns where its volumes are kept.
fn erase(
    mut file: SettingsFile,
    settings: &agent::Settings,
    was_member: bool,
    output: Output,
) -> Result<Option<PathBuf>, Failure> {
    if was_member && let Err(error) = agent::remove_firewall() {
        warn(&format!("its firewall table may remain: {error:#}"), output);
    }
    let kept = agent::erase(&settings.state_dir)?;
    if was_member {
        for key in ["coordinator", "name", "address", "public_address"] {
            file.remove(key);
        }
        file.save()?;
    }
    output.say("This host is in no fleet.");
    if let Some(kept) = &kept {
        output.say(format_args!(
            "Its volumes are kept in {}. `tidewall volume attach` brings one back.",
            kept.display()
        ));
    }
    if systemd::is_active(systemd::COORDINATOR) {
        output.say("Its coordinator runs on.");
    }
    Ok(kept)
}
