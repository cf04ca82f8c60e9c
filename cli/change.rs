//! The path of every changing command: plan, show, ask, start, follow.

use std::fs::Permissions;
use std::io::{BufRead, IsTerminal, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use reqwest::Method;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use shared::api::plan::{Intent, MAX_PLAN_SIZE, Plan};
use shared::api::requests::Submission;
use shared::api::status::OperationStatus;
use shared::base::ids::RequestId;
use shared::base::text::joined;
use shared::fleet_file::FileError;
use shared::wire::{Problem, ProblemCode};

use crate::args::{ChangeFlags, FileFlags};
use crate::connection::{BRIEFLY, Connection};
use crate::failure::Failure;
use crate::input::{self, Bundle};
use crate::output::Output;
use crate::{follow, show};

/// A submission that got no answer may have been taken, so it is repeated until one comes.
const SUBMIT_PATIENCE: Duration = Duration::from_secs(30);
/// A plan holds the services' environment.
const PRIVATE: u32 = 0o600;

pub enum Request {
    Fresh(Intent, Box<Bundle>),
    Saved(Box<RawValue>),
}

impl From<Intent> for Request {
    fn from(intent: Intent) -> Self {
        Self::Fresh(intent, Box::default())
    }
}

impl Request {
    /// A saved plan is JSON, so it starts with a brace, which no TOML file can.
    pub fn from_file(flags: &FileFlags, prune: bool, start_empty: bool) -> Result<Self, Failure> {
        let bytes = input::read_named(&flags.file, MAX_PLAN_SIZE.0)?;
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        if !json.trim_ascii_start().starts_with(b"{") {
            let (file, bundle) = input::parse(&flags.file, &bytes, &flags.vars)?;
            return Ok(Self::Fresh(Intent::Apply { file, prune, start_empty }, bundle.into()));
        }
        let refuse =
            |message: String| FileError::whole(&flags.file.to_string_lossy(), message).into();
        if bytes.len() as u64 > MAX_PLAN_SIZE.0 {
            return Err(refuse(format!("the plan is over the limit of {MAX_PLAN_SIZE}")));
        } else if prune || start_empty || !flags.vars.vars.is_empty() {
            return Err(refuse(
                "a saved plan is complete, so --start-empty, --var and --prune do not apply".into(),
            ));
        }
        serde_json::from_slice(json)
            .map(Self::Saved)
            .map_err(|error| refuse(format!("this is not a plan: {error}")))
    }
}

pub async fn run(
    connection: &Connection,
    request: Request,
    flags: &ChangeFlags,
    output: Output,
) -> Result<(), Failure> {
    let (text, bundle): (Box<RawValue>, _) = match request {
        Request::Saved(json) => (json, None),
        Request::Fresh(intent, bundle) => {
            (connection.post("/v1/plans", &intent).await?, Some(*bundle))
        }
    };
    let (plan, mut started) = (Plan::verified(text.get())?, None);
    let outcome =
        review_and_run(connection, &plan, &text, &mut started, bundle, flags, output).await;
    // The tree of a large plan takes long to build, and only programs see it.
    if output == Output::Text {
        return outcome;
    }
    let mut document = json!(text);
    started.into_iter().for_each(|operation| document["operation"] = json!(operation));
    outcome.map(|()| output.document(&document)).map_err(|failure| failure.within(document))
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
        let check = |client: &transport::client::Client| {
            client.request(Method::POST, "/v1/plans/check").json(text)
        };
        connection.insist(BRIEFLY, async |client| client.send(check(client)).await).await?;
    }
    // With --no-wait, standard output holds the operation's id and nothing else.
    match output {
        Output::Text if flags.no_wait => crate::output::complain(show::plan(plan)),
        _ => output.say(show::plan(plan)),
    }
    if let Some(path) = &flags.out {
        upload(connection, plan, bundle.as_ref()).await?;
        save(path, &json!(text))?;
        output.say(format_args!("Saved. Carry it out with: tidewall apply {}", path.display()));
    }
    if !plan.executable {
        // On a terminal the reasons stand just above. Standard error alone must have them too.
        let seen = output == Output::Text && std::io::stdout().is_terminal();
        let reasons = joined(plan.blockers.iter().map(|blocker| &blocker.message), "; ");
        let reasons = if seen { "nothing was changed" } else { &reasons };
        return Err(Failure::new("blocked", format_args!("the plan is blocked: {reasons}")));
    }
    if plan.changes_nothing() || flags.dry_run || (flags.out.is_some() && !flags.yes) {
        return Ok(());
    }
    if !flags.yes {
        ask("Apply this plan?", output)?;
    }
    upload(connection, plan, bundle.as_ref()).await?;
    let submission = Submission {
        request: RequestId::from_bits(files::random::random_bits()),
        plan: text.to_owned(),
    };
    let answer = connection
        .insist(SUBMIT_PATIENCE, async |client| client.post("/v1/operations", &submission).await);
    *started = answer.await?;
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

pub fn ask(question: &str, output: Output) -> Result<(), Failure> {
    if !std::io::stdin().is_terminal() || output == Output::Json {
        return Err(Failure::bad_input(
            "nothing was changed: there is no terminal to ask on, so pass --yes",
        ));
    }
    let _ = write!(std::io::stderr(), "{question} [y/N] ");
    let mut answer = String::new();
    let _ = std::io::stdin().lock().read_line(&mut answer);
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::new("declined", "nothing was changed")),
    }
}

async fn upload(
    connection: &Connection,
    plan: &Plan,
    bundle: Option<&Bundle>,
) -> Result<(), Problem> {
    for digest in plan.artifacts.iter().map(|artifact| artifact.digest) {
        let path = format!("/v1/blobs/{}", digest.hex());
        // A key goes from memory, so that no copy of it is left in a temporary folder.
        if let Some(pem) = bundle.and_then(|bundle| bundle.key_of(digest)) {
            let put = |client: &transport::client::Client| {
                client.request(Method::PUT, &path).body(pem.0.to_string())
            };
            connection.insist(BRIEFLY, async |client| client.send(put(client)).await).await?;
        }
        let Some(file) = bundle.and_then(|bundle| bundle.file_of(digest)) else { continue };

        let send = connection.insist(BRIEFLY, async |client| {
            match client.send(client.request(Method::HEAD, &path)).await {
                Err(problem) if problem.code == ProblemCode::NotFound => {
                    client.upload(digest, file).await
                }
                answer => answer.map(drop),
            }
        });
        send.await?;
    }
    Ok(())
}

/// Refuses to write over anything but a plan, such as the fleet file after a slip of the hand.
fn save(path: &Path, plan: &Value) -> Result<(), Failure> {
    let is_file = std::fs::metadata(path).is_ok_and(|file| file.is_file());
    let is_plan = |old: Vec<u8>| {
        let json = old.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&old).trim_ascii();
        json.is_empty()
            || serde_json::from_slice(json).is_ok_and(|it: Value| it["plan_id"].is_string())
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
