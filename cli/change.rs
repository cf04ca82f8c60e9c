//! The path of every changing command: plan, show, ask, start, follow.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use shared::api::plan::{Intent, MAX_PLAN_SIZE, Mode, Plan};
use shared::api::requests::Submission;
use shared::api::status::OperationStatus;
use shared::base::ids::{RequestId, ServiceName};
use shared::base::text::joined;
use transport::routes::coordinator::{CheckPlan, CreatePlan, PlanText, SubmitPlan};

use crate::connection::Connection;
use crate::failure::Failure;
use crate::follow;
use crate::input::{self, Bundle};
use crate::output::{self, Output, complain};
use crate::prompt::confirm;
use crate::upload::upload;

/// A submission that got no answer may have been taken, so it is repeated until one comes.
const SUBMIT_PATIENCE: Duration = Duration::from_secs(30);
/// A plan holds the services' environment.
const PRIVATE: u32 = 0o600;

#[derive(Args, Default)]
pub struct ChangeFlags {
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
    /// Stop after the plan
    #[arg(long)]
    pub dry_run: bool,
    /// Save the plan, and upload its artifacts, for `apply PLAN`. Nothing is changed, unless --yes
    /// is given too
    #[arg(long, value_name = "PLAN")]
    pub out: Option<PathBuf>,
    /// Print the operation's id instead of following it
    #[arg(long)]
    pub no_wait: bool,
}

pub enum ChangeRequest {
    Fresh(Intent, Box<Bundle>),
    Saved(Box<RawValue>),
}

impl From<Intent> for ChangeRequest {
    fn from(intent: Intent) -> Self {
        Self::Fresh(intent, Box::default())
    }
}

pub async fn run(
    connection: &Connection,
    request: impl Into<ChangeRequest>,
    flags: &ChangeFlags,
    output: Output,
) -> Result<(), Failure> {
    let (text, fresh): (Box<RawValue>, _) = match request.into() {
        ChangeRequest::Saved(json) => (json, None),
        ChangeRequest::Fresh(intent, bundle) => {
            let text = connection.execute(CreatePlan::request(&intent).verbatim()).await?;
            (text, Some((intent, *bundle)))
        }
    };
    let (plan, mut started) = (Plan::verified(text.get())?, None);
    // Only `cert rotate-ca` itself takes a copy of the files along to the new CA.
    let is_saved = fresh.is_none() || flags.out.is_some();
    if plan.mode == Mode::RotateCa && is_saved && connection.files().is_none_or(|it| it.is_copy()) {
        return Err(Failure::bad_input(
            "a saved plan for a new CA would lock you out; run `tidewall cert rotate-ca` without --out",
        ));
    }
    let (sent, bundle) = fresh.unzip();
    if let Some((service, key)) = sent.and_then(|it| ignored_key(&it, &plan.intent)) {
        let why = format!("the coordinator is too old for `{key}` of {service}; upgrade it first");
        return Err(anyhow::anyhow!(why).into());
    }
    let outcome =
        review_and_run(connection, &plan, &text, &mut started, bundle, flags, output).await;
    // The tree of a large plan takes long to build, and only programs see it.
    if output == Output::Text {
        return outcome;
    }
    let mut document = json!(text);
    if let Some(operation) = started {
        document["operation"] = json!(operation);
    }
    outcome.map(|()| output.document(&document)).map_err(|failure| failure.within(document))
}

/// An older coordinator drops the keys that it does not know, so its plan comes back without them.
fn ignored_key(sent: &Intent, planned: &Intent) -> Option<(ServiceName, String)> {
    fn missing(sent: &Value, planned: &Value) -> Option<String> {
        // The coordinator works out the first two, and seals parts of the last.
        let is_rewritten = |key: &str| ["image", "architectures", "env"].contains(&key);
        let mut keys = sent.as_object()?.iter().filter(|(key, _)| !is_rewritten(key));
        keys.find_map(|(key, value)| match planned.get(key) {
            Some(planned) => missing(value, planned),
            None => Some(key.clone()),
        })
    }
    let (Intent::Apply { file: sent, .. }, Intent::Apply { file: planned, .. }) = (sent, planned)
    else {
        return None;
    };
    let mut changed = sent.services.iter().zip(&planned.services).filter(|(a, b)| a != b);
    changed.find_map(|(a, b)| Some((a.name.clone(), missing(&json!(a), &json!(b))?)))
}

/// Sets `started`, if it gets that far. There is no bundle for a saved plan.
async fn review_and_run(
    connection: &Connection,
    plan: &Plan,
    text: &RawValue,
    started: &mut Option<OperationStatus>,
    bundle: Option<Bundle>,
    flags: &ChangeFlags,
    output: Output,
) -> Result<(), Failure> {
    if bundle.is_none() {
        connection.execute(CheckPlan::request(&PlanText(text.to_owned()))).await?;
    }
    // With --no-wait, standard output holds the operation's id and nothing else.
    if output == Output::Text && flags.no_wait {
        complain(output::plan::describe(plan));
    } else {
        output.say(output::plan::describe(plan));
    }
    if let Some(path) = &flags.out {
        upload(connection, plan, bundle.as_ref()).await?;
        save(path, &json!(text))?;
        if plan.executable {
            output.say(format_args!("Saved. Carry it out with: tidewall apply {}", path.display()));
        } else {
            output.say(format_args!("Saved in {}, for reading only.", path.display()));
        }
    }
    if !plan.executable && output == Output::Text {
        let failure = Failure::new("blocked", "the plan is blocked, and nothing was changed");
        return Err(failure.with_details(output::plan::blockers(plan)));
    } else if !plan.executable {
        let reasons = joined(plan.blockers.iter().map(|blocker| &blocker.message), "; ");
        return Err(Failure::new("blocked", format_args!("the plan is blocked: {reasons}")));
    }
    if plan.changes_nothing() || flags.dry_run || (flags.out.is_some() && !flags.yes) {
        return Ok(());
    }
    if !flags.yes {
        let fleet = plan.fleet_name.as_ref().map_or(plan.fleet.to_string(), ToString::to_string);
        confirm(&format!("Apply this plan to the fleet {fleet}?"), output)?;
    }
    upload(connection, plan, bundle.as_ref()).await?;
    let submission = Submission {
        request: RequestId::from_bits(files::random::random_bits()),
        plan: text.to_owned(),
    };
    *started = connection.execute_within(SUBMIT_PATIENCE, SubmitPlan::request(&submission)).await?;
    let Some(operation) = started else { return Ok(()) };
    if flags.no_wait {
        output.say(operation.id);
        Ok(())
    } else {
        output.say(format_args!(
            "Operation {} has started. It goes on if you close this terminal.",
            operation.id
        ));
        follow::to_the_end(connection, operation, output).await
    }
}

/// Refuses to write over anything but a plan, such as the fleet file after a slip of the hand.
fn save(path: &Path, plan: &Value) -> Result<(), Failure> {
    let is_file = std::fs::metadata(path).is_ok_and(|file| file.is_file());
    let is_plan = |old: Vec<u8>| {
        let json = input::as_utf8(&old);
        json.trim_ascii().is_empty()
            || serde_json::from_slice(&json).is_ok_and(|it: Value| it["plan_id"].is_string())
    };
    if is_file && !input::read_up_to(path, MAX_PLAN_SIZE.0).is_ok_and(is_plan) {
        return Err(Failure::bad_input(format_args!(
            "{} exists and is not a plan, so it is left alone",
            path.display()
        )));
    }
    let mut options = std::fs::OpenOptions::new();
    let opened = options.write(true).create(true).truncate(true).mode(PRIVATE).open(path);
    let written = opened.and_then(|mut file| {
        if is_file {
            // It fails for another user's file, whose mode is theirs to choose.
            let _ = file.set_permissions(Permissions::from_mode(PRIVATE));
        }
        file.write_all(format!("{plan:#}\n").as_bytes())
    });
    written.map_err(|error| {
        Failure::bad_input(format_args!("cannot write {}: {error}", path.display()))
    })
}
