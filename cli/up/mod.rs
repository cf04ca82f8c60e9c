//! `tidewall up`: looks at hosts through SSH, plans, makes them a fleet, and signs this machine in.

mod addresses;
mod carry_out;
mod describe;
mod facts;
mod flags;
mod plan;
mod progress;
mod sign_in;
mod steps;

use std::os::fd::AsRawFd;
use std::path::PathBuf;

use anyhow::Context;
use carry_out::Member;
use console::style;
pub use flags::UpFlags;
use futures_util::StreamExt;
use futures_util::future::join_all;
use plan::{Fleet, Host, Plan, Request};
use serde_json::{Value, json};
use shared::base::ids::FleetName;
use shared::base::text::{counted, joined, printable};
use sign_in::{Origin, SignIn};
use steps::{Finding, Level};
use tokio::sync::Mutex;
use transport::routes::coordinator::NameFleet;

use crate::commands::node;
use crate::contexts::{self, Choice, Contexts};
use crate::failure::Failure;
use crate::output::{Output, complain};
use crate::prompt::confirm;
use crate::ssh::shell::{Passwords, Shell};
use crate::ssh::{self, Destination};

/// A jump host's sshd begins to refuse at ten logins that are under way.
const LOGINS_AT_ONCE: usize = 8;

/// `definition` is the command line's, for the manuals in the package that this program makes.
pub async fn run(
    flags: UpFlags,
    choice: &Choice,
    definition: clap::Command,
    output: Output,
) -> Result<(), Failure> {
    flags.check()?;
    let (packages, contexts) = (flags.packages()?, Contexts::of_user()?);
    let asked = if let Choice::Context(name) = choice { Some(name) } else { None };
    let origin = asked.map(|name| origin_of(&contexts, name)).transpose()?.flatten();
    let (hosts, shells) = survey(&flags, origin.as_ref().map(|it| &it.host)).await;

    let is_blank = |host: &Host| host.facts.as_ref().ok().and_then(|it| it.fleet()).is_none();
    let fleet_name = flags.fleet.as_ref().or(asked.filter(|_| hosts.iter().all(is_blank)));
    let fleet = origin.map(|it| it.fleet);
    let mut plan = plan::draw(&Request {
        hosts: &hosts,
        packages: &packages,
        fleet_name,
        fleet,
        mesh_network: flags.mesh_network(),
    });
    plan.fleet = plan.fleet.and_then(|fleet| refuse_a_twin(&contexts, &hosts, fleet));
    let sign_in = plan.fleet.as_ref().ok().map(|fleet| {
        let node = plan.hosts[fleet.lead].as_ref().ok().and_then(|it| it.node.as_ref());
        SignIn::plan(&contexts, asked, fleet, node.map_or("fleet", |it| it.as_str()))
    });
    let mut document = describe::document(&hosts, &plan, sign_in.as_ref());
    match describe::plan(&hosts, &plan, sign_in.as_ref()) {
        text if text.is_empty() => {}
        text => output.say(text),
    }
    let outcome = match (&plan.fleet, &sign_in) {
        (Ok(fleet), Some(sign_in)) => {
            let run = Run {
                hosts: &hosts,
                shells: &shells,
                plan: &plan,
                fleet,
                sign_in,
                contexts: &contexts,
                output,
            };
            run.ask_and_carry_out(&flags, definition, &mut document).await
        }
        (blocked, _) => {
            let why = blocked.as_ref().err().map_or("", String::as_str);
            Err(Failure::new("blocked", format_args!("nothing was changed: {why}")))
        }
    };
    outcome.map(|()| output.document(&document)).map_err(|failure| failure.within(document))
}

/// `None` for a context that is yet to be made.
fn origin_of(contexts: &Contexts, name: &FleetName) -> Result<Option<Origin>, Failure> {
    let origin = Origin::of(contexts, name);
    if origin.is_none() && (contexts.has(name) || name.as_str() == contexts::DEFAULT) {
        return Err(Failure::bad_input(format_args!(
            "the context {name} is not one that `up` has made; leave --context out, or give a new name"
        )));
    }
    Ok(origin)
}

/// No new fleet begins while a host that is known as a coordinator cannot be asked.
fn refuse_a_twin(contexts: &Contexts, hosts: &[Host], fleet: Fleet) -> Result<Fleet, String> {
    let is_silent =
        |it: &Destination| hosts.iter().any(|host| host.destination == *it && host.facts.is_err());
    match Origin::all(contexts).find(|(_, origin)| fleet.id.is_none() && is_silent(&origin.host)) {
        Some((name, origin)) => {
            Err(format!("{} is the coordinator of {name}, and is left out", origin.host))
        }
        None => Ok(fleet),
    }
}

/// Connects to each host, and asks for its facts. `lead` is the coordinator's, if that is known.
async fn survey(
    flags: &UpFlags,
    lead: Option<&Destination>,
) -> (Vec<Host>, Vec<Option<Mutex<Shell>>>) {
    let unnamed_lead = lead.filter(|lead| !flags.hosts.contains(lead));
    let destinations: Vec<_> = flags.hosts.iter().chain(unnamed_lead).collect();
    // On a terminal each login may ask questions, which must not run into each other.
    let at_once = if ssh::has_terminal() { 1 } else { LOGINS_AT_ONCE };
    let passwords = Passwords::default();
    let log_in = async |destination: &&Destination| {
        complain(style(format!("Connecting to {destination}")).dim().for_stderr());
        Shell::open(destination, &passwords).await
    };
    let logins: Vec<_> =
        futures_util::stream::iter(&destinations).map(log_in).buffered(at_once).collect().await;
    let probe = async |login: anyhow::Result<Shell>| {
        let mut shell = login?;
        anyhow::Ok((steps::probe(&mut shell, &flags.more_packages).await?, shell))
    };
    let (mut hosts, mut shells) = (Vec::<Host>::new(), Vec::new());
    for (destination, probed) in
        destinations.iter().zip(join_all(logins.into_iter().map(probe)).await)
    {
        let (facts, shell) = match probed {
            Ok((facts, shell)) => (Ok(facts), Some(Mutex::new(shell))),
            Err(error) => (Err(format!("{error:#}")), None),
        };
        let is_same =
            |host: &Host| matches!((&host.facts, &facts), (Ok(a), Ok(b)) if a.boot == b.boot);
        if Some(*destination) != unnamed_lead || !hosts.iter().any(is_same) {
            hosts.push(flags.host(destination, facts));
            shells.push(shell);
        }
    }
    (hosts, shells)
}

/// A plan that is not blocked.
struct Run<'a> {
    hosts: &'a [Host],
    shells: &'a [Option<Mutex<Shell>>],
    plan: &'a Plan,
    fleet: &'a Fleet,
    sign_in: &'a SignIn,
    contexts: &'a Contexts,
    output: Output,
}

impl Run<'_> {
    async fn ask_and_carry_out(
        &self,
        flags: &UpFlags,
        definition: clap::Command,
        document: &mut Value,
    ) -> Result<(), Failure> {
        let mut outcomes: Vec<_> = self
            .plan
            .hosts
            .iter()
            .map(|it| it.as_ref().map(|_| Vec::new()).map_err(String::clone))
            .collect();
        if flags.dry_run {
            return self.verdict(&outcomes);
        }
        let changes_hosts = self.plan.hosts.iter().flatten().any(|work| !work.changes_nothing());
        if !flags.yes && (changes_hosts || self.sign_in.is_new || self.fleet.gets_name) {
            confirm("Apply this plan?", self.output)?;
        }
        for (index, outcome) in self.change_hosts(definition).await? {
            outcomes[index] = outcome.map_err(|error| format!("{error:#}"));
            let entry = &mut document["hosts"][index];
            match &outcomes[index] {
                Ok(findings) => entry["findings"] = json!(findings),
                Err(problem) => entry["problem"] = json!(problem),
            }
        }
        let found = self
            .hosts
            .iter()
            .zip(&outcomes)
            .flat_map(|(host, it)| it.iter().flatten().map(move |it| (host, it)));
        match describe::findings(&Vec::from_iter(found)) {
            text if text.is_empty() => {}
            text => self.output.say(format_args!("\n{text}")),
        }
        let signed_in = match outcomes[self.fleet.lead] {
            Ok(_) => self.sign_in(document).await.context("cannot sign in"),
            Err(_) => Ok(()),
        };
        match (self.verdict(&outcomes), signed_in) {
            (Err(failure), Err(error)) => {
                complain(format_args!("warning: {}", printable(&format!("{error:#}"))));
                Err(failure)
            }
            (verdict, signed_in) => verdict.and(signed_in.map_err(Failure::from)),
        }
    }

    async fn change_hosts(
        &self,
        definition: clap::Command,
    ) -> Result<Vec<(usize, anyhow::Result<Vec<Finding>>)>, Failure> {
        let mut packages =
            self.plan.hosts.iter().flatten().filter_map(|work| work.package.as_ref());
        let own = packages.find(|package| package.file.is_none()).map(|it| it.make(definition));
        let own = own.transpose().context("cannot make a package of this program")?;
        // Without a name, it does not outlast a run that is interrupted.
        let own = own.map(tempfile::NamedTempFile::into_file);
        let own =
            own.as_ref().map(|file| PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd())));

        let taking_part = self.plan.hosts.iter().enumerate().filter_map(|(index, work)| {
            Some((index, work.as_ref().ok()?, self.shells[index].as_ref()?))
        });
        let taking_part: Vec<_> = taking_part.collect();
        let names =
            Vec::from_iter(taking_part.iter().map(|it| self.hosts[it.0].destination.to_string()));
        let members = taking_part.into_iter().zip(progress::lines(&names)).map(
            |((index, work, shell), line)| {
                let package =
                    work.package.as_ref().and_then(|it| it.file.as_deref().or(own.as_deref()));
                let has_haproxy = self.hosts[index].facts.as_ref().is_ok_and(|it| it.has_haproxy);
                Member { index, shell, work, package, has_haproxy, line }
            },
        );
        let members: Vec<_> = members.collect();
        Ok(members
            .iter()
            .map(|it| it.index)
            .zip(carry_out::run(self.fleet, &members).await)
            .collect())
    }

    async fn sign_in(&self, document: &mut Value) -> anyhow::Result<()> {
        let Self { fleet, sign_in, contexts, output, .. } = self;
        let shell = self.shells[fleet.lead].as_ref().expect("the lead has been reached");
        let host = &self.hosts[fleet.lead].destination;
        let connection =
            sign_in.carry_out(contexts, &mut *shell.lock().await, host, fleet.address).await?;
        if let Some(name) = fleet.name.as_ref().filter(|_| fleet.gets_name) {
            connection.execute(NameFleet::request(name)).await?;
        }
        let status = connection.status().await?;
        document["fleet"] = json!(status.fleet);
        output.say(format_args!("\n{}\n", node::summary_table(&status.nodes)));
        for warning in &status.warnings {
            output.say(format_args!("{} {}", style("warning:").yellow(), printable(warning)));
        }
        if self.plan.hosts.iter().flatten().any(|work| work.is_upgrade) {
            output.say("CHANGELOG.md has the rest of the steps from the first release.");
        }
        let is_current = contexts.current().is_ok_and(|current| current == sign_in.context);
        let overridden = contexts.what_overrides().filter(|_| is_current);
        if let Some(why) = &overridden {
            output.say(format_args!("{} {}", style("warning:").yellow(), printable(why)));
        }
        let flag = if is_current && overridden.is_none() {
            String::new()
        } else {
            format!(" --context {}", sign_in.context)
        };
        let is_direct = connection.addresses().all() == connection.client.addresses().all();
        let way = if is_direct {
            String::new()
        } else {
            format!(", through SSH since {} does not answer here", fleet.address)
        };
        let next = if status.services.is_empty() { "apply fleet.toml" } else { "status" };
        output.say(format_args!(
            "You are signed in to {}{way}. Next: tidewall {next}{flag}",
            sign_in.context
        ));
        Ok(())
    }

    /// Names each host that is not as it should be.
    fn verdict(&self, outcomes: &[Result<Vec<Finding>, String>]) -> Result<(), Failure> {
        let faults = self.hosts.iter().zip(outcomes).filter_map(|(host, outcome)| {
            let why = match outcome {
                Ok(findings) => &findings.iter().find(|it| it.level == Level::Problem)?.message,
                Err(why) => why,
            };
            Some((&host.destination, why))
        });
        let faults: Vec<_> = faults.collect();
        if faults.is_empty() {
            return Ok(());
        }
        let message = format_args!(
            "{} of {} cannot be used yet. Mend the cause, and run the same command again",
            faults.len(),
            counted(self.hosts.len(), "host"),
        );
        let details = faults.iter().map(|(host, why)| format!("  {host}: {}", printable(why)));
        Err(Failure::new("hosts_failed", message).with_details(joined(details, "\n")))
    }
}
