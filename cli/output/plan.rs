//! A plan, as a diff.

use std::collections::BTreeMap;

use console::{StyledObject, style};
use shared::api::certificates::PlannedCertificate;
use shared::api::plan::{
    Action, ActionKind, Change, ChangeKind, Edit, NewNode, Plan, PlanKind, PlannedQueue,
    ProxyForecast, StopLimit,
};
use shared::base::text::{counted, joined, printable};
use shared::base::units::Resources;
use shared::haproxy::decision::{ReloadDecision, Verdict};

/// Beyond this many, a service's actions are summed up by node.
const MAX_ACTION_LINES: usize = 24;
const MAX_CERTIFICATE_LINES: usize = 12;
const MAX_VALUE_CHARS: usize = 200;

fn added<T>(text: T) -> StyledObject<T> {
    style(text).green()
}

fn changed<T>(text: T) -> StyledObject<T> {
    style(text).yellow()
}

fn removed<T>(text: T) -> StyledObject<T> {
    style(text).red()
}

/// A line for each. They are the command's error, so [`describe`] leaves them out.
pub fn blockers(plan: &Plan) -> String {
    let label = removed("blocked:").bold().for_stderr();
    joined(plan.blockers.iter().map(|it| format!("{label} {}", printable(&it.message))), "\n")
}

/// What every plan begins with.
pub fn fleet_line(label: &str) -> String {
    format!("Fleet {}", style(label).bold())
}

pub fn describe(plan: &Plan) -> String {
    let mut blocks: Vec<Vec<String>> =
        plan.changes.iter().map(|change| change_lines(plan, change)).collect();
    let new_node = |node: &NewNode| {
        let (name, group, Resources { cpu, memory }) = (&node.name, &node.group, node.capacity);
        added(format!("+ {name} (a new node of group {group}: {cpu} cpu, {memory})"))
            .bold()
            .to_string()
    };
    blocks.insert(0, plan.new_nodes.iter().map(new_node).collect());
    blocks.insert(0, vec![fleet_line(&plan.fleet_label())]);
    blocks.push(staying_lines(plan));
    if let shared::api::plan::Intent::Upgrade { packages } = &plan.intent {
        let files = packages.iter().map(|it| (&it.build.architecture, it.artifact.digest));
        blocks
            .push(files.map(|(of, digest)| format!("The package for {of} is {digest}")).collect());
    }
    blocks.push(certificate_lines(&plan.certificates));
    blocks.push(plan.proxies.iter().flat_map(proxy_lines).collect());
    let mut notes: Vec<_> =
        plan.warnings.iter().map(|text| format!("{} {text}", changed("warning:"))).collect();
    notes.extend(plan.data_as_of.map(|at| {
        let loss = "It will lack all that was written since";
        format!("{} the data goes back to {at}, {}. {loss}", changed("warning:"), super::ago(at))
    }));
    if !plan.unnamed_services.is_empty() {
        let names = joined(&plan.unnamed_services, ", ");
        let more = plan.unnamed_service_count.saturating_sub(plan.unnamed_services.len());
        let more = if more > 0 { format!(" and {more} more") } else { String::new() };
        notes.push(format!("Not in the file, and kept unless you pass --prune: {names}{more}"));
    }
    blocks.push(notes);
    if plan.executable {
        blocks.push(vec![summary(plan)]);
    }
    joined(blocks.iter().filter(|block| !block.is_empty()).map(|block| block.join("\n")), "\n\n")
}

/// Replicas that a cordon leaves where they are, and moves that are held.
fn staying_lines(plan: &Plan) -> Vec<String> {
    let impacts = plan.impacts.chunk_by(|a, b| a.service == b.service).map(|impacts| {
        let slots = impacts
            .iter()
            .take(MAX_ACTION_LINES)
            .map(|stays| format!("{}/{} on {}", stays.service, stays.slot, stays.node));
        let more = if impacts.len() > MAX_ACTION_LINES { ", …" } else { "" };
        format!("stays: {}{more}", joined(slots, ", "))
    });
    let held = plan.moves.iter().filter(|moved| moved.to.is_none()).take(MAX_ACTION_LINES);
    let held = held.map(|held| {
        format!(
            "{} {}/{} on {} needs a volume migration",
            changed("held:"),
            held.service,
            held.slot,
            held.from
        )
    });
    impacts.chain(held).collect()
}

fn change_lines(plan: &Plan, change: &Change) -> Vec<String> {
    let target = &change.target;
    let heading = match change.kind {
        ChangeKind::Create => added(format!("+ {target} (new)")),
        ChangeKind::Update | ChangeKind::Move => changed(format!("~ {target}")),
        ChangeKind::Restart => changed(format!("~ {target} (restart)")),
        ChangeKind::Remove => removed(format!("- {target} (remove)")),
    };
    let project = change.project.as_ref().map(|it| format!(" in project {it}")).unwrap_or_default();
    let mut lines = vec![format!("{}{project}", heading.bold())];
    lines.extend(change.edits.iter().flat_map(edit_lines));
    lines.extend(change.preludes.iter().map(|step| format!("    first {}", printable(step))));
    let limit = plan.stop_limits.binary_search_by(|it| it.service.as_str().cmp(target));
    lines.extend(limit.ok().map(|at| limit_line(&plan.stop_limits[at])));
    let queue = plan.queues.binary_search_by(|it| it.service.as_str().cmp(target));
    lines.extend(queue.ok().into_iter().flat_map(|at| queue_lines(&plan.queues[at])));
    if change.actions.len() <= MAX_ACTION_LINES {
        lines.extend(change.actions.iter().map(|action| {
            let moved = plan.moves.iter().find(|moved| {
                moved.service.as_str() == target && moved.slot == action.slot && moved.to.is_some()
            });
            let from =
                moved.map(|moved| format!(", moving from {}", moved.from)).unwrap_or_default();
            format!("    {} {target}/{} on {}{from}", verb(action), action.slot, action.node)
        }));
        return lines;
    }
    let mut counts = BTreeMap::<_, usize>::new();
    for action in &change.actions {
        *counts.entry((verb(action), &action.node)).or_default() += 1;
    }
    lines.extend(counts.iter().map(|((verb, node), count)| {
        format!("    {verb} {} on {node}", counted(*count, "replica"))
    }));
    let moves = plan.moves.iter().filter(|moved| moved.service.as_str() == target);
    lines.extend(moves.filter_map(|moved| {
        Some(format!(
            "    {target}/{} moves from {} to {}",
            moved.slot,
            moved.from,
            moved.to.as_ref()?
        ))
    }));
    lines
}

fn limit_line(StopLimit { drain, stop_grace, .. }: &StopLimit) -> String {
    let drain = drain.map(|time| format!("{time} for its open connections (drain), then "));
    let line = format!(
        "    each replica that stops gets {}{stop_grace} to exit (stop_grace)",
        drain.unwrap_or_default()
    );
    style(line).dim().to_string()
}

fn queue_lines(PlannedQueue { queued, restarted, .. }: &PlannedQueue) -> Vec<String> {
    let mut lines = Vec::new();
    for same in queued.chunk_by(|a, b| a.limit == b.limit) {
        let names = joined(same.iter().map(|it| &it.service), ", ");
        let limit = same[0].limit;
        lines.push(format!(
            "    while it is down, requests to {names} wait for at most {limit} (queue)"
        ));
    }
    if !restarted.is_empty() {
        lines.push(format!("    then restart {} (restart_with)", joined(restarted, ", ")));
    }
    lines
}

fn verb(action: &Action) -> String {
    match action.kind {
        ActionKind::Start => added("start  "),
        ActionKind::Replace => changed("replace"),
        ActionKind::Stop => removed("stop   "),
    }
    .to_string()
}

pub fn edit_lines(edit: &Edit) -> impl Iterator<Item = String> {
    // Long values are shown from where they start to differ.
    let (from, to) =
        (edit.from.as_deref().unwrap_or_default(), edit.to.as_deref().unwrap_or_default());
    let same = from.chars().zip(to.chars()).take_while(|(a, b)| a == b).count();
    let skipped = if same > MAX_VALUE_CHARS / 2 { same - MAX_VALUE_CHARS / 4 } else { 0 };
    let line = |sign: char, value: &str| {
        let shown: String = value.chars().skip(skipped).take(MAX_VALUE_CHARS).collect();
        let before = if skipped > 0 { "…" } else { "" };
        let after = if value.chars().count() > skipped + MAX_VALUE_CHARS { "…" } else { "" };
        let equals = if value.is_empty() { "" } else { " = " };
        printable(&format!("    {sign} {}{equals}{before}{shown}{after}", edit.key))
    };
    let from = edit.from.as_ref().map(|value| removed(line('-', value)).to_string());
    from.into_iter().chain(edit.to.as_ref().map(|value| added(line('+', value)).to_string()))
}

fn proxy_lines(proxy: &ProxyForecast) -> Vec<String> {
    if proxy.starts {
        return vec![format!("{}: starts a proxy for its calls", style(&proxy.name).bold())];
    }
    let ops = joined(proxy.ops.iter().map(|op| format!("{} {}", op.count, op.kind)), ", ");
    let what = match proxy.reload_decision.verdict {
        Verdict::Reload => changed("reloads, without dropping a connection".to_owned()).to_string(),
        Verdict::Runtime => format!("no reload; at run time: {ops}"),
        Verdict::FileOnly => "no reload, and nothing to do at run time".into(),
    };
    [format!("{}: {what}", style(&proxy.name).bold())]
        .into_iter()
        .chain(reason_lines(&proxy.reload_decision))
        .collect()
}

pub fn reason_lines(reload_decision: &ReloadDecision) -> impl Iterator<Item = String> {
    let more = Some(reload_decision.omitted_reason_count).filter(|count| *count > 0);
    let more = more.map(|count| format!("    and {count} more"));
    reload_decision
        .reasons
        .iter()
        .map(|reason| format!("    {}", printable(&reason.message)))
        .chain(more)
}

fn summary(plan: &Plan) -> String {
    if plan.changes_nothing() {
        return "No changes: the fleet is already as asked.".into();
    }
    if plan.mode == shared::api::plan::Mode::Upgrade {
        return format!(
            "Plan {}: {} to upgrade, in this order; no replica or proxy restarts. If one does not return, all are put back.",
            plan.plan_id.short(),
            counted(plan.changes.len(), "host")
        );
    }
    if plan.mode.is_upkeep() {
        let verb = if plan.mode == shared::api::plan::Mode::Reboot { "reboot" } else { "replace" };
        return format!(
            "Plan {}: {} to {verb}.",
            plan.plan_id.short(),
            counted(plan.changes.len(), "node")
        );
    }
    let growth = match plan.new_nodes.len() {
        0 => String::new(),
        count => format!("{} to add; ", counted(count, "node")),
    };
    let count = |kind| {
        plan.changes.iter().flat_map(|change| &change.actions).filter(|a| a.kind == kind).count()
    };
    let moves = plan.moves.iter().filter(|moved| moved.to.is_some()).count();
    let (verb, replaced) =
        if plan.kind == PlanKind::Movement && (moves > 0 || plan.data_as_of.is_none()) {
            ("move", moves)
        } else {
            ("replace", count(ActionKind::Replace))
        };
    let (started, stopped) = (count(ActionKind::Start), count(ActionKind::Stop));
    let replicas = match started + replaced + stopped {
        0 => "no replica starts or stops".into(),
        _ => format!("{started} to start, {replaced} to {verb}, {stopped} to stop"),
    };
    let reloads = plan
        .proxies
        .iter()
        .filter(|it| it.reload_decision.verdict == Verdict::Reload && !it.starts)
        .count();
    format!(
        "Plan {}: {growth}{replicas}; {}.",
        plan.plan_id.short(),
        counted(reloads, "proxy reload"),
    )
}

fn certificate_lines(certificates: &[PlannedCertificate]) -> Vec<String> {
    let line = |PlannedCertificate { host, directory, problem }: &PlannedCertificate| {
        let heading = style(format!("+ certificate for {host}")).green().bold();
        let (ca, problem) = (directory.authority(), problem.as_deref().map(printable));
        let problem =
            problem.map(|why| format!("\n    the last try failed: {why}")).unwrap_or_default();
        format!("{heading} (from {ca}; installed and renewed at run time){problem}")
    };
    let mut lines: Vec<_> = certificates.iter().take(MAX_CERTIFICATE_LINES).map(line).collect();
    let more = certificates.len() - lines.len();
    lines.extend((more > 0).then(|| format!("  and {more} more")));
    lines
}
