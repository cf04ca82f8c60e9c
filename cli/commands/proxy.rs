//! `tidewall proxy`.

use std::io::Write;

use clap::Subcommand;
use console::style;
use serde_json::json;
use shared::api::plan::Intent;
use shared::api::status::ProxyStatus;
use shared::base::ids::NodeName;
use shared::base::proxy_text::FileKind;
use shared::base::text::{counted, joined};
use shared::haproxy::decision::ReloadDecision;
use shared::haproxy::op::Op;
use transport::routes::coordinator::{GetProxyConfig, ListProxyDiffs};

use crate::change::{self, ChangeFlags};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::output::plan::reason_lines;
use crate::output::table::{note, or_dash, table};

#[derive(Subcommand)]
pub enum ProxyCommand {
    /// List the proxies, each with the verdict and reasons of its last apply
    Ls,
    /// Print the files that a proxy runs, without private keys
    Config {
        /// [default: the first]
        proxy: Option<NodeName>,
        /// Only this file, as it is
        #[arg(long, value_name = "NAME")]
        file: Option<String>,
    },
    /// Say what each proxy still lacks of the files that it should have
    Diff { proxy: Option<NodeName> },
    /// Take a proxy out of service: turn its ready path, run `before_drain`, await its last request
    Drain {
        proxy: NodeName,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Put a proxy back in service: turn its ready path, and run `after_return`
    Return {
        proxy: NodeName,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// After an upgrade of Tidewall, reload every proxy into this version's configuration
    Upgrade {
        #[command(flatten)]
        flags: ChangeFlags,
    },
}

pub async fn run(
    connection: &Connection,
    command: ProxyCommand,
    output: Output,
) -> Result<(), Failure> {
    let (intent, flags) = match command {
        ProxyCommand::Ls => return list(connection, output).await,
        ProxyCommand::Config { proxy, file } => {
            return config(connection, proxy, file, output).await;
        }
        ProxyCommand::Diff { proxy } => return diff(connection, proxy, output).await,
        ProxyCommand::Drain { proxy, flags } => (Intent::DrainProxy { proxy }, flags),
        ProxyCommand::Return { proxy, flags } => (Intent::ReturnProxy { proxy }, flags),
        ProxyCommand::Upgrade { flags } => (Intent::UpgradeProxies, flags),
    };
    change::run(connection, intent, &flags, output).await
}

async fn list(connection: &Connection, output: Output) -> Result<(), Failure> {
    let proxies = connection.status().await?.proxies;
    output.say(proxies_table(&proxies));
    output.document(&json!({ "proxies": proxies }));
    Ok(())
}

async fn config(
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
    let mut render = connection.execute(GetProxyConfig::request(&proxy)).await?;
    let names = joined(render.files.iter().map(|file| &file.name), ", ");
    render.files.retain(|file| {
        only.as_ref()
            .map_or(file.name.kind() != FileKind::Structure, |only| file.name.as_str() == only)
    });
    if render.files.is_empty() {
        return Err(no_such(format_args!("such file; {proxy} has {names}")));
    }
    for file in &render.files {
        let text = file.text.as_deref().unwrap_or("# not shown, because it holds a private key\n");
        let heading = if only.is_some() {
            String::new()
        } else {
            format!("{}\n", style(format!("### {}", file.name.path())).dim())
        };
        if output == Output::Text {
            let _ = write!(std::io::stdout().lock(), "{heading}{text}");
        }
    }
    output.document(&json!({ "name": proxy, "render": render.id, "files": render.files }));
    Ok(())
}

async fn diff(
    connection: &Connection,
    only: Option<NodeName>,
    output: Output,
) -> Result<(), Failure> {
    let mut diffs = connection.execute(ListProxyDiffs::request()).await?;
    if let Some(name) = only {
        diffs.retain(|diff| diff.name == name);
        if diffs.is_empty() {
            return Err(no_such(format_args!("proxy {name}")));
        }
    }
    for diff in &diffs {
        if diff.applied == Some(diff.wanted) && diff.reload_decision.reasons.is_empty() {
            output.say(format_args!(
                "{}: has render {}, as it should",
                style(&diff.name).bold(),
                diff.wanted.short()
            ));
        } else {
            output.say(describe_diff(&diff.name, &diff.reload_decision, &diff.ops));
            for file in &diff.changed_files {
                output.say(format_args!("    {file} differs"));
            }
        }
    }
    output.document(&json!({ "proxies": diffs }));
    Ok(())
}

fn no_such(what: impl std::fmt::Display) -> Failure {
    Failure::new("not_found", format_args!("there is no {what}"))
}

pub fn describe_diff(
    who: impl std::fmt::Display,
    reload_decision: &ReloadDecision,
    ops: &[Op],
) -> String {
    let lines = reason_lines(reload_decision).chain(ops.iter().map(|op| format!("    {op}")));
    joined(
        [format!("{}: {}", style(who).bold(), reload_decision.verdict)].into_iter().chain(lines),
        "\n",
    )
}

pub fn proxies_table(proxies: &[ProxyStatus]) -> String {
    let mut rows = Vec::new();
    for proxy in proxies {
        let state = match (proxy.in_sync, proxy.reload_pending) {
            (true, _) if !proxy.in_service => style("out of service").yellow(),
            (true, _) => style("in sync").green(),
            (false, true) => style("reload due").yellow(),
            (false, false) => style("behind").yellow(),
        };
        rows.push(vec![
            proxy.name.to_string(),
            state.to_string(),
            or_dash(Some(joined(&proxy.listeners, ",")).filter(|text| !text.is_empty())),
            or_dash(proxy.haproxy_version.as_ref().and_then(|version| version.split('-').next())),
            proxy.reloads.to_string(),
            or_dash(proxy.verdict.map(|verdict| {
                if proxy.reloads == 0 && verdict == shared::haproxy::decision::Verdict::Reload {
                    "start".into()
                } else {
                    verdict.to_string()
                }
            })),
        ]);
        let first_start = |reason: &&shared::haproxy::decision::Reason| {
            proxy.reloads == 0 && reason.subject.is_empty()
        };
        rows.extend(
            proxy
                .reasons
                .iter()
                .filter(|reason| !first_start(reason))
                .map(|reason| note(&reason.message)),
        );
        if !proxy.calls.is_empty() {
            rows.push(vec![
                style(format!("  serves its node's calls to {}", joined(&proxy.calls, ", ")))
                    .dim()
                    .to_string(),
            ]);
        }
        rows.extend(proxy.problem.iter().map(note));
        if let Some(drift) = proxy.last_drift.first() {
            rows.push(note(format!(
                "drift repaired {}; last, {drift}",
                counted(proxy.drift_count as usize, "time")
            )));
        }
    }
    table(&["PROXY", "STATE", "LISTENS ON", "HAPROXY", "RELOADS", "LAST APPLY"], rows)
}
