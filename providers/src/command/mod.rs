//! The `command` provider: the operator's program, given one JSON document for each call.

mod process;

use std::collections::BTreeSet;

use anyhow::{Context, anyhow, bail, ensure};
use futures_util::future::BoxFuture;
use serde::Serialize;
use shared::base::ids::GroupName;
use shared::base::text::{decode_lossy, printable};
use shared::spec::group::MAX_INSTANCES;
use shared::wire::provider::{Call, InstanceId, Inventory};

use crate::provider::Provider;

const PROTOCOL_VERSION: u32 = 1;

#[derive(Serialize)]
struct ProgramRequest<'a, Action> {
    version: u32,
    group: &'a GroupName,
    #[serde(flatten)]
    action: Action,
}

#[derive(Serialize)]
#[serde(tag = "action", rename = "refresh")]
struct Refresh<'a> {
    known: &'a [InstanceId],
}

pub struct CommandProvider {
    program: String,
    arguments: Vec<String>,
}

impl CommandProvider {
    pub fn new(command: &[String]) -> anyhow::Result<Self> {
        let Some((program, arguments)) = command.split_first().filter(|(p, _)| !p.is_empty())
        else {
            bail!("`command` names no program: give the program, then its arguments");
        };
        ensure!(!command.iter().any(|word| word.contains('\0')), "`command` has a NUL character");
        Ok(Self { program: program.clone(), arguments: arguments.to_vec() })
    }

    async fn ask(&self, group: &GroupName, action: impl Serialize) -> anyhow::Result<Vec<u8>> {
        let mut input =
            serde_json::to_vec(&ProgramRequest { version: PROTOCOL_VERSION, group, action })?;
        // For a shell's `read`, which fails on an unfinished line.
        input.push(b'\n');
        process::run(&self.program, &self.arguments, &input).await
    }
}

impl Provider for CommandProvider {
    fn refresh<'a>(
        &'a self,
        group: &'a GroupName,
        known: &'a [InstanceId],
    ) -> BoxFuture<'a, anyhow::Result<Inventory>> {
        Box::pin(async move {
            let output = self.ask(group, Refresh { known }).await?;
            read_inventory(&output)
                .with_context(|| format!("{} printed a bad inventory", printable(&self.program)))
        })
    }

    fn call<'a>(
        &'a self,
        group: &'a GroupName,
        call: &'a Call,
    ) -> BoxFuture<'a, anyhow::Result<()>> {
        Box::pin(async move { self.ask(group, call).await.map(drop) })
    }
}

fn read_inventory(output: &[u8]) -> anyhow::Result<Inventory> {
    let json = decode_lossy(output);
    ensure!(!json.trim_ascii().is_empty(), "its output is empty");
    let inventory: Inventory = serde_json::from_str(&json).map_err(explain)?;

    let count = inventory.instances.len();
    ensure!(count <= MAX_INSTANCES, "it has {count} instances, and the limit is {MAX_INSTANCES}");
    let mut ids = BTreeSet::new();
    for instance in &inventory.instances {
        ensure!(ids.insert(&instance.id), "it lists {} twice", instance.id);
    }
    if let (Some(min), Some(max)) = (inventory.min, inventory.max) {
        ensure!(min <= max, "its min, {min}, is above its max, {max}");
    }
    Ok(inventory)
}

/// serde's message quotes the offending value, which can be of any length.
fn explain(error: serde_json::Error) -> anyhow::Error {
    const SHOWN_CHARS: usize = 300;
    let place = format!(" at line {} column {}", error.line(), error.column());
    let message = error.to_string();
    let reason = message.strip_suffix(&place).unwrap_or(&message);
    anyhow!("{}{place}", printable(&reason.chars().take(SHOWN_CHARS).collect::<String>()))
}
