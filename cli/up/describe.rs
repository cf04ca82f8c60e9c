//! The plan of `up` and its outcome, for people and for programs.

use console::style;
use serde_json::{Value, json};
use shared::base::text::{counted, joined, printable};

use super::plan::{Fleet, Host, Plan, SetUp, Work};
use super::sign_in::SignIn;
use super::steps::{Finding, Level};
use crate::output::plan::fleet_line;

fn steps(fleet: &Fleet, work: &Work) -> Vec<String> {
    let mut steps = Vec::new();
    if let Some(package) = &work.package {
        let source =
            package.file.as_ref().map_or("this program".into(), |it| it.display().to_string());
        let version = &package.version;
        steps.push(match (work.is_upgrade, work.is_coordinator) {
            (false, _) => {
                format!("install tidewall {version} from {source}, and what it depends on")
            }
            (true, is_first) => format!(
                "replace its package with {version} from {source}{}; no replica or proxy restarts",
                if is_first { ", before other hosts" } else { "" }
            ),
        });
    }
    if !work.more_packages.is_empty() {
        steps.push(format!("install {}", work.more_packages.join(", ")));
    }
    steps.extend(work.set_up.as_ref().map(|set_up| match set_up {
        SetUp::Init(reach) if reach.mapping().is_some() => {
            format!(
                "start the coordinator at {}, which leads to its {}",
                fleet.address,
                reach.own()
            )
        }
        SetUp::Init(_) => format!("start the coordinator at {}", fleet.address),
        SetUp::Join { public_address: Some(public), .. } => {
            format!("join, to be reached at {public}")
        }
        SetUp::Join { is_behind_nat: true, .. } => "join, from behind NAT".into(),
        SetUp::Join { address: Some(address), .. } => format!("join, at {address}"),
        SetUp::Join { .. } => "join".into(),
        SetUp::FinishJoining => "finish joining".into(),
    }));
    if let (Some(SetUp::Init(_)), Some(network)) = (&work.set_up, fleet.mesh_network) {
        steps.push(format!("begin an encrypted mesh, {network}"));
    }
    steps
}

fn host_lines(fleet: Option<&Fleet>, host: &Host, work: &Result<Work, String>) -> Vec<String> {
    let destination = &host.destination;
    let (fleet, work) = match (fleet, work) {
        (_, Err(why)) => {
            return vec![format!(
                "{} {}",
                style(format!("! {destination} is left out:")).red().bold(),
                printable(why)
            )];
        }
        (None, Ok(_)) => return Vec::new(),
        (Some(fleet), Ok(work)) => (fleet, work),
    };
    let parts = work.is_coordinator.then(|| "coordinator".to_owned());
    let parts = joined(parts.into_iter().chain(work.roles.iter().map(ToString::to_string)), ", ");
    let name = work.node.as_ref().map_or(destination.host(), |name| name.as_str());
    let heading = match work.set_up {
        Some(SetUp::Init(_) | SetUp::Join { .. }) => {
            style(format!("+ {name} ({parts})")).green().bold()
        }
        _ if work.changes_nothing() => style(format!("  {name} ({parts})")).dim(),
        _ => style(format!("~ {name} ({parts})")).yellow().bold(),
    };
    let system = printable(host.facts.as_ref().map_or("", |it| &it.system));
    let steps = steps(fleet, work).into_iter().map(|it| format!("    {}", printable(&it)));
    let warning = |it: &String| format!("    {} {}", style("warning:").yellow(), printable(it));
    let heading = format!("{heading} on {destination}, {system}");
    [heading].into_iter().chain(steps).chain(work.warnings.iter().map(warning)).collect()
}

pub fn plan(hosts: &[Host], plan: &Plan, sign_in: Option<&SignIn>) -> String {
    let fleet = plan.fleet.as_ref().ok();
    let lines =
        hosts.iter().zip(&plan.hosts).flat_map(|(host, work)| host_lines(fleet, host, work));
    let lines = joined(lines, "\n");
    let Some((fleet, sign_in)) = fleet.zip(sign_in) else { return lines };

    let mut closing = Vec::new();
    if let Some(name) = fleet.name.as_ref().filter(|_| fleet.gets_name) {
        closing.push(format!("The fleet gets the name {name}."));
    }
    if sign_in.is_new {
        let instead =
            sign_in.displaces.as_ref().map(|it| format!(" instead of {it}")).unwrap_or_default();
        closing.push(format!(
            "This machine gets the context {}, as its current one{instead}.",
            sign_in.context
        ));
    }
    let count = |is: fn(&Work) -> bool| plan.hosts.iter().flatten().filter(|it| is(it)).count();
    let added = count(|it| it.set_up.is_some());
    let changed = count(|it| it.set_up.is_none() && !it.changes_nothing());
    let left_out = plan.hosts.iter().filter(|it| it.is_err()).count();
    closing.push(match added + changed + left_out + closing.len() {
        0 => "No changes: the fleet is already as asked.".into(),
        _ => format!(
            "Plan: {} to add, {changed} to change, {left_out} left out.",
            counted(added, "host")
        ),
    });
    [fleet_line(&fleet.label()), lines, closing.join("\n")].join("\n\n")
}

pub fn document(hosts: &[Host], plan: &Plan, sign_in: Option<&SignIn>) -> Value {
    let fleet = plan.fleet.as_ref().ok();
    let entry = |(host, planned): (&Host, &Result<Work, String>)| {
        let (none, problem) = (Work::default(), planned.as_ref().err());
        let work = planned.as_ref().unwrap_or(&none);
        json!({
            "destination": host.destination, "node": work.node, "roles": work.roles,
            "coordinator": work.is_coordinator, "package": work.package,
            "steps": fleet.map(|fleet| steps(fleet, work)).unwrap_or_default(),
            "warnings": work.warnings, "problem": problem, "findings": [],
        })
    };
    json!({
        "fleet": fleet.and_then(|it| it.id),
        "fleet_name": fleet.and_then(|it| it.name.as_ref()),
        "coordinator": fleet.map(|it| it.address),
        "context": sign_in.map(|it| &it.context),
        "executable": fleet.is_some(),
        "hosts": Vec::from_iter(hosts.iter().zip(&plan.hosts).map(entry)),
    })
}

/// Each finding once, with the hosts that have it.
pub fn findings(all: &[(&Host, &Finding)]) -> String {
    let firsts = all
        .iter()
        .enumerate()
        .filter(|(at, it)| all[..*at].iter().all(|earlier| earlier.1 != it.1));
    let lines = firsts.map(|(_, (_, finding))| {
        let hosts = all.iter().filter(|it| it.1 == *finding).map(|it| &it.0.destination);
        let level = match finding.level {
            Level::Problem => style("problem:").red().bold(),
            _ => style("warning:").yellow(),
        };
        let fix = finding
            .fix
            .as_ref()
            .map(|it| format!("\n    fix: {}", printable(it)))
            .unwrap_or_default();
        format!("{level} on {}: {}{fix}", joined(hosts, ", "), printable(&finding.message))
    });
    joined(lines, "\n")
}
