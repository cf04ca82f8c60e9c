//! The commands that look at proxies and their renders.

use std::io::Write;

use console::style;
use planner::proxy::diff::Decision;
use planner::views::offline::OfflineDiff;
use serde_json::json;
use shared::base::ids::NodeName;
use shared::base::proxy_text::FileKind;
use shared::base::text::joined;
use shared::haproxy::decision::ReloadDecision;
use shared::haproxy::op::Op;
use shared::wire::proxy::{ProxyDiff, WireRender};

use crate::args::DiffFlags;
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::{input, show};

pub fn describe(
    who: impl std::fmt::Display,
    reload_decision: &ReloadDecision,
    ops: &[Op],
) -> String {
    let lines = show::reason_lines(reload_decision).chain(ops.iter().map(|op| format!("    {op}")));
    joined(
        [format!("{}: {}", style(who).bold(), reload_decision.verdict)].into_iter().chain(lines),
        "\n",
    )
}

pub fn offline_diff(flags: &DiffFlags, output: Output) -> Result<(), Failure> {
    let ((old, _), (new, _)) =
        (input::load(&flags.old, &flags.vars)?, input::load(&flags.new, &flags.vars)?);
    let diff =
        OfflineDiff::between(&old, &new, flags.haproxy_version).map_err(Failure::bad_input)?;
    let Decision { reload_decision, ops, .. } = &diff.decision;
    output.say(describe(format_args!("HAProxy {}", diff.version), reload_decision, ops));
    output.document(&diff.document());
    Ok(())
}

pub async fn list(connection: &Connection, output: Output) -> Result<(), Failure> {
    let proxies = connection.status().await?.proxies;
    output.say(show::proxies(&proxies));
    output.document(&json!({ "proxies": proxies }));
    Ok(())
}

fn no_such(what: impl std::fmt::Display) -> Failure {
    Failure::new("not_found", format_args!("there is no {what}"))
}

pub async fn live_diff(
    connection: &Connection,
    only: Option<NodeName>,
    output: Output,
) -> Result<(), Failure> {
    let mut diffs: Vec<ProxyDiff> = connection.get("/v1/proxies/diff", &()).await?;
    if let Some(name) = only {
        diffs.retain(|diff| diff.name == name);
        diffs.first().ok_or_else(|| no_such(format_args!("proxy {name}")))?;
    }
    for diff in &diffs {
        if diff.applied == Some(diff.wanted) && diff.reload_decision.reasons.is_empty() {
            output.say(format_args!(
                "{}: has render {}, as it should",
                style(&diff.name).bold(),
                diff.wanted.short()
            ));
        } else {
            output.say(describe(&diff.name, &diff.reload_decision, &diff.ops));
            diff.changed_files
                .iter()
                .for_each(|file| output.say(format_args!("    {file} differs")));
        }
    }
    output.document(&json!({ "proxies": diffs }));
    Ok(())
}

pub async fn config(
    connection: &Connection,
    proxy: Option<NodeName>,
    only: Option<String>,
    output: Output,
) -> Result<(), Failure> {
    let proxy = match proxy {
        Some(proxy) => proxy,
        None => {
            connection
                .status()
                .await?
                .proxies
                .into_iter()
                .next()
                .ok_or_else(|| no_such("proxy"))?
                .name
        }
    };
    let path = format!("/v1/proxies/{proxy}/config");
    let mut render: WireRender = connection.get(&path, &()).await?;
    let names = joined(render.files.iter().map(|file| &file.name), ", ");
    render.files.retain(|file| {
        only.as_ref()
            .map_or(file.name.kind() != FileKind::Structure, |only| file.name.as_str() == only)
    });
    render.files.first().ok_or_else(|| no_such(format_args!("such file; {proxy} has {names}")))?;
    for file in render.files.iter().filter(|_| output == Output::Text) {
        let text = file.text.as_deref().unwrap_or("# not shown, because it holds a private key\n");
        let heading = if only.is_some() {
            String::new()
        } else {
            format!("{}\n", style(format!("### {}", file.name.path())).dim())
        };
        let _ = write!(std::io::stdout().lock(), "{heading}{text}");
    }
    output.document(&json!({ "name": proxy, "render": render.id, "files": render.files }));
    Ok(())
}
