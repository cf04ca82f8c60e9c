//! What is run on a host.

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use coordinator::CLIENT_FILE;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use shared::base::text::joined;
use shared::base::units::Period;
use shared::wire::node::NodeRole;

use super::facts::{Facts, PROBE};
use super::plan::{Fleet, SetUp, Work};
use super::progress::Line;
use crate::ssh::cause;
use crate::ssh::shell::{Shell, word};

const QUICK: Period = Period::seconds(120);
const SET_UP: Period = Period::seconds(600);
const APT: Period = Period::seconds(1800);
/// A new host often begins its life with an unattended upgrade.
const APT_LOCK: Duration = Duration::from_secs(600);
/// The coordinator runs by then, so this is for tunnels to form and for slow hosts.
const JOIN_WAIT: Period = Period::seconds(60);
/// For a daemon that has just started to be all there.
const SETTLING: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_secs(1);
/// The coordinator verifies Let's Encrypt with it. A private archive may well lack it.
const RECOMMENDED: &str =
    "$(apt-cache policy ca-certificates | grep -q 'Candidate: [0-9]' && echo ca-certificates)";
/// By this, the probe tells an `init` that was cut off from one that was to make no node.
const UNFINISHED: &str = "/var/lib/tidewall/init-is-unfinished";

pub async fn probe(shell: &mut Shell, packages: &[String]) -> anyhow::Result<Facts> {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let script = format!("set -- {}\n{PROBE}", joined(packages.iter().map(word), " "));
    let mut facts = Facts::read(&shell.run(&script, QUICK).await?.text, now);
    (facts.reached_at, facts.dialled) = (shell.reached_at, shell.dialled);
    Ok(facts)
}

/// `package` is the file of the one that `work` names.
pub async fn install(
    shell: &mut Shell,
    work: &Work,
    package: Option<&Path>,
    has_haproxy: bool,
    line: &Line,
) -> anyhow::Result<()> {
    if package.is_none() && work.more_packages.is_empty() {
        return Ok(());
    }
    let mut wanted: Vec<_> = work.more_packages.iter().map(word).collect();
    if let Some(package) = package {
        line.step("sending the package");
        let on_sent = |percent| line.detail(format_args!("sending the package: {percent}%"));
        shell.send_file(package, "tidewall.deb", on_sent).await?;
        wanted.extend([RECOMMENDED.into(), r#"--reinstall "$sent/tidewall.deb""#.into()]);
    }
    // One source that is broken need not be one that matters.
    let stale = apt(shell, "update", "updating apt's lists", line).await?.err();
    let install = format!(
        "install --yes --no-install-recommends --no-remove --allow-downgrades \
         -o Dpkg::Options::=--force-confdef -o Dpkg::Options::=--force-confold {}",
        wanted.join(" ")
    );
    if let Err(why) = apt(shell, &install, "installing", line).await? {
        let before = stale.map(|it| format!(" Before that: {it}")).unwrap_or_default();
        bail!("apt-get has failed: {why}{before}");
    }
    if package.is_some() && !has_haproxy {
        // Debian has started an HAProxy of its own, which no one has asked for.
        shell.run("systemctl disable --now haproxy.service", QUICK).await?;
    }
    Ok(())
}

/// The inner error is apt's own.
async fn apt(
    shell: &mut Shell,
    arguments: &str,
    doing: &str,
    line: &Line,
) -> anyhow::Result<Result<(), String>> {
    // needrestart would restart whatever uses a library that is replaced.
    let script =
        format!("DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 apt-get --quiet {arguments}");
    let began = Instant::now();
    line.step(doing);
    loop {
        let answer = shell.run(&script, APT).await?;
        if answer.is_ok {
            return Ok(Ok(()));
        } else if !answer.text.contains("Could not get lock") || began.elapsed() > APT_LOCK {
            let is_cause = |it: &&str| it.starts_with("E: ") || it.contains("Depends: ");
            let causes = joined(answer.text.lines().filter(is_cause), "\n");
            return Ok(Err(cause(if causes.is_empty() { &answer.text } else { &causes })));
        }
        line.step(format_args!("{doing}, once another apt has ended"));
        tokio::time::sleep(PAUSE).await;
    }
}

/// Runs a script that ends with a command of Tidewall's. Returns its document, also with an error.
async fn document(shell: &mut Shell, script: &str) -> anyhow::Result<Value> {
    let answer = shell.run(&format!("{script} --json"), SET_UP).await?;
    let mut documents = answer.text.lines().rev().filter_map(|it| serde_json::from_str(it).ok());
    documents.find(Value::is_object).with_context(|| cause(&answer.text))
}

async fn tidewall(shell: &mut Shell, script: &str) -> anyhow::Result<Value> {
    let document = document(shell, script).await?;
    match document["error"]["message"].as_str() {
        Some(message) => bail!("{message}"),
        None => Ok(document),
    }
}

fn coordinator_file(name: &str) -> String {
    word(coordinator::Settings::default().state_dir.join(name).display())
}

async fn as_administrator(shell: &mut Shell, arguments: &str) -> anyhow::Result<Value> {
    tidewall(shell, &format!("tidewall --config {} {arguments}", coordinator_file(CLIENT_FILE)))
        .await
}

pub async fn read_coordinator_file(shell: &mut Shell, name: &str) -> anyhow::Result<String> {
    let answer = shell.run(&format!("cat {}", coordinator_file(name)), QUICK).await?;
    if answer.is_ok { Ok(answer.text) } else { bail!("{}", cause(&answer.text)) }
}

fn flag(name: &str, value: Option<impl ToString>) -> String {
    value.map(|value| format!(" --{name} {}", word(value))).unwrap_or_default()
}

fn role_flags(roles: &[NodeRole]) -> String {
    joined(roles.iter().map(|role| format!(" --{role}")), "")
}

pub async fn init(shell: &mut Shell, fleet: &Fleet, work: &Work) -> anyhow::Result<()> {
    let Some(SetUp::Init(reach)) = work.set_up else { return Ok(()) };
    let flags = [
        flag("fleet", fleet.name.as_ref()),
        flag("name", work.node.as_ref()),
        flag("address", Some(reach.own())),
        flag("public-address", reach.mapping()),
        fleet.mesh_network.map_or(" --no-mesh".into(), |it| flag("mesh-network", Some(it))),
        role_flags(&work.roles),
    ];
    // Nobody gets the token that it prints.
    let init = format!("touch {UNFINISHED}; tidewall init --valid-for 1s{}", flags.concat());
    tidewall(shell, &init).await?;
    shell.run(&format!("rm {UNFINISHED}"), QUICK).await.map(drop)
}

/// Waits for a coordinator that has just been restarted. A status alone could be another one's.
pub async fn await_coordinator(shell: &mut Shell) -> anyhow::Result<()> {
    let began = Instant::now();
    loop {
        let unit = shell.run("systemctl is-active tidewall-coordinator", QUICK).await?;
        let answer = match unit.is_ok {
            true => as_administrator(shell, "status").await.map(drop),
            false => Err(anyhow::anyhow!("see `journalctl -u tidewall-coordinator`")),
        };
        match answer {
            Err(_) if began.elapsed() < SETTLING => tokio::time::sleep(PAUSE).await,
            answer => return answer.context("its coordinator does not answer"),
        }
    }
}

pub async fn join_token(lead: &mut Shell, roles: &[NodeRole]) -> anyhow::Result<String> {
    let issued =
        as_administrator(lead, &format!("token create --valid-for 5m{}", role_flags(roles)))
            .await?;
    Ok(issued["token"].as_str().context("the coordinator gave no token")?.into())
}

pub async fn join(
    shell: &mut Shell,
    coordinator: SocketAddr,
    token: &str,
    work: &Work,
) -> anyhow::Result<()> {
    let flags = match work.set_up {
        Some(SetUp::Join { address, public_address, .. }) => {
            flag("name", work.node.as_ref())
                + &flag("address", address)
                + &flag("public-address", public_address)
        }
        _ => String::new(),
    };
    let (token, coordinator) = (word(token), word(coordinator));
    let script = format!(
        "TIDEWALL_JOIN_TOKEN={token} tidewall join {coordinator} --wait {JOIN_WAIT}{flags}"
    );
    tidewall(shell, &script).await.map(drop)
}

#[derive(Serialize, Deserialize, PartialEq)]
pub struct Finding {
    pub check: String,
    pub level: Level,
    pub message: String,
    pub fix: Option<String>,
}

#[derive(Serialize, Deserialize, PartialEq, Clone, Copy)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    Problem,
    #[serde(other)]
    Warning,
}

/// Returns its warnings and problems. A fleet that has just changed gets some time to form its tunnels.
pub async fn doctor(shell: &mut Shell, has_changed: bool) -> anyhow::Result<Vec<Finding>> {
    // Whatever fleet root may be signed in to there is not this host's business.
    let script = "XDG_CONFIG_HOME=/nonexistent tidewall doctor";
    let began = Instant::now();
    loop {
        let mut document = document(shell, script).await?;
        let Ok(mut findings) = serde_json::from_value::<Vec<Finding>>(document["findings"].take())
        else {
            bail!(
                "doctor has failed: {}",
                document["error"]["message"].as_str().unwrap_or_default()
            );
        };
        findings.retain(|it| it.level != Level::Ok);
        let may_pass =
            findings.iter().any(|it| it.level == Level::Problem || it.check == "reachability");
        if !(may_pass && has_changed && began.elapsed() < SETTLING) {
            return Ok(findings);
        }
        tokio::time::sleep(PAUSE).await;
    }
}
