//! A `[service.NAME]` table.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::interpolate::Names;
use super::source::Located;
use super::value::{Table, Value};
use super::{Attachments, health, placement, traffic};
use crate::service::{Count, Health, MAX_REPLICAS, Role, RunSpec, ServiceSpec, UpdatePolicy};
use crate::template::Template;
use crate::units::{Period, Resources};

/// These make sense only for a service that has a `command`.
const PROCESS_KEYS: &[&str] = &[
    "command",
    "artifact",
    "replicas",
    "cpu",
    "memory",
    "env",
    "port",
    "stop_grace",
    "limits",
    "placement",
    "volumes",
    "persistent",
];

pub fn read(value: &Value, attachments: &mut dyn Attachments) -> Result<ServiceSpec, Located> {
    let name = value.parsed_key()?;
    let table = value.table().map_err(|_| value.expected("a table such as [service.web]"))?;
    let runs = table.get("command").is_some();
    if !runs {
        table.get("external").map_or_else(|| table.required("command"), Ok)?;
        if let Some(key) = PROCESS_KEYS.iter().find(|key| table.get(key).is_some()) {
            return Err(table
                .blame(key, "this needs a `command`; an external server is not run by Tidewall"));
        }
    }
    let spec = ServiceSpec {
        name,
        count: table.read("replicas", count)?.unwrap_or(Count::Fixed(runs.into())),
        routes: table.each("route", traffic::route)?,
        traffic: traffic::read(&table)?,
        drain: table.amount_or("drain", Period::seconds(30))?,
        update: table.read("update", update)?.unwrap_or_default(),
        placement: placement::placement(&table)?,
        run: Arc::new(run(&table, attachments)?),
    };
    table.verdict(spec.check())?;
    Ok(spec)
}

fn run(table: &Table, attachments: &mut dyn Attachments) -> Result<RunSpec, Located> {
    let entries = table.entries("env")?;
    let mut names = Names::new();
    for entry in &entries {
        names.insert(entry.key(), entry.written("a string, number or boolean")?);
    }
    let mut env = BTreeMap::new();
    for entry in &entries {
        env.insert(entry.parsed_key()?, entry.template(&names)?);
    }
    let role = table.read("port", role)?.unwrap_or(Role::Server);
    let volumes = placement::volumes(table)?;
    Ok(RunSpec {
        persistent: table.read("persistent", Value::boolean)?.unwrap_or(!volumes.is_empty()),
        volumes,
        limits: placement::limits(table)?,
        command: table.read("command", |value| command(value, &names))?.unwrap_or_default(),
        tls: table.read("backend_tls", |value| traffic::backend_tls(value, attachments))?,
        env,
        role,
        health: (table.read("health", |value| health::read(value, role, &names))?)
            .unwrap_or(Health::default_for(role)),
        reserve: Resources {
            cpu: table.read("cpu", Value::amount)?.unwrap_or_default(),
            memory: table.read("memory", Value::amount)?.unwrap_or_default(),
        },
        stop_grace: table.amount_or("stop_grace", Period::seconds(10))?,
        artifact: table.read("artifact", |value| {
            attachments.artifact(&value.string()?).map_err(|problem| value.blame(problem))
        })?,
    })
}

pub fn command(value: &Value, names: &Names) -> Result<Vec<Template>, Located> {
    let words = value.list().ok_or_else(|| {
        value.expected("a list such as [\"./server\", \"--port\", \"${PORT}\"] (there is no shell)")
    })?;
    words.iter().map(|word| word.template(names)).collect()
}

fn role(value: &Value) -> Result<Role, Located> {
    if value.is_integer() {
        return Err(value.blame(
            "Tidewall gives each replica its own port: listen on ${PORT}. Only `port = false`, \
             for a worker, can be set",
        ));
    }
    Ok(if value.boolean()? { Role::Server } else { Role::Worker })
}

fn count(value: &Value) -> Result<Count, Located> {
    const WANTED: &str = "a whole number or \"global\"";
    match value.scalar(WANTED)?.as_str() {
        "global" => Ok(Count::Global),
        text if text.starts_with(char::is_alphabetic) => Err(value.expected(WANTED)),
        _ => value.whole_number(MAX_REPLICAS).map(Count::Fixed),
    }
}

fn update(value: &Value) -> Result<UpdatePolicy, Located> {
    let table = value.table()?;
    let amount = |key| table.read(key, |value| value.whole_number(MAX_REPLICAS));
    let default = UpdatePolicy::default();
    Ok(UpdatePolicy {
        surge: amount("surge")?.unwrap_or(default.surge),
        unavailable: amount("unavailable")?.unwrap_or(default.unavailable),
        deadline: table.amount_or("deadline", default.deadline)?,
    })
}
