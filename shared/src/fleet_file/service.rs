//! A `[service.NAME]` table.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::interpolate::Names;
use super::ports;
use super::program::{self, Environment};
use super::source::Located;
use super::value::{Table, Value};
use super::{Attachments, backup, command, placement, traffic};
use crate::base::units::Period;
use crate::spec::group::Share;
use crate::spec::job::{BeforeDeploy, DEFAULT_TIME_LIMIT};
use crate::spec::release::{Autoscale, Canary};
use crate::spec::service::{
    Count, DEFAULT_DRAIN, MAX_REPLICAS, ServiceSpec, UpdatePolicy, default_queue,
};
use crate::spec::volume::MountPath;

/// These make sense only for a service that has a `command` or an `image`.
const PROCESS_KEYS: &[&str] = &[
    "command",
    "artifact",
    "replicas",
    "cpu",
    "memory",
    "env",
    "port",
    "ports",
    "cluster",
    "stop_grace",
    "stop_signal",
    "limits",
    "placement",
    "volumes",
    "persistent",
    "uses",
    "secrets",
    "files",
    "env_file",
    "mounts",
    "before_deploy",
];

/// With the volumes of its image, if that is shipped.
pub fn read(
    value: &Value,
    attachments: &mut dyn Attachments,
) -> Result<(ServiceSpec, BTreeSet<MountPath>), Located> {
    let name = super::own_name(value)?;
    let table = value.table().map_err(|_| value.expected("a table such as [service.web]"))?;
    let runs = table.get("command").or(table.get("image")).is_some();
    if !runs {
        table.get("external").map_or_else(|| table.required("command"), Ok)?;
        if let Some(key) = PROCESS_KEYS.iter().find(|key| table.get(key).is_some()) {
            return Err(table
                .blame(key, "this needs a `command`; an external server is not run by Tidewall"));
        }
    }
    let listening = ports::read(&table)?;
    let environment = Environment::read(&table, &listening.ports, attachments)?;
    let (count, autoscale) =
        table.read("replicas", count)?.unwrap_or((Count::Fixed(runs.into()), None));
    let (run, declared) = program::run(&table, &environment, listening, attachments)?;
    let spec = ServiceSpec {
        name,
        scratch: table.each("scratch", Value::parsed)?.into_iter().collect(),
        count,
        autoscale,
        job: None,
        separate_data: table.read("separate_data", Value::boolean)?.unwrap_or(run.cluster),
        aliases: table.each("aliases", Value::parsed)?.into_iter().collect(),
        architectures: declared.architectures,
        open_to: table.each("open_to", Value::parsed)?.into_iter().collect(),
        before_deploy: table
            .read("before_deploy", |value| before_deploy(value, &environment.names))?,
        routes: table.each("route", |value| traffic::route(value, &run.ports))?,
        traffic: traffic::read(&table, &run.ports)?,
        drain: table.amount_or("drain", DEFAULT_DRAIN)?,
        queue: table.read("queue", Value::time_or_false)?.unwrap_or(default_queue()),
        restart_with: table.each("restart_with", Value::parsed)?.into_iter().collect(),
        copies: backup::copies(&table, &environment.names)?,
        update: table.read("update", update)?.unwrap_or_default(),
        placement: placement::placement(&table)?,
        run: Arc::new(run),
    };
    table.locate(spec.check())?;
    Ok((spec, declared.volumes))
}

fn before_deploy(value: &Value, names: &Names) -> Result<BeforeDeploy, Located> {
    if !value.is_table() {
        return Ok(BeforeDeploy {
            command: command::read(value, names)?,
            timeout: DEFAULT_TIME_LIMIT,
            each_slot: None,
        });
    }
    let table = value.table()?;
    Ok(BeforeDeploy {
        command: command::read(&table.required("command")?, names)?,
        timeout: table.amount_or("timeout", DEFAULT_TIME_LIMIT)?,
        each_slot: table.read("each_slot", Value::boolean)?,
    })
}

fn count(value: &Value) -> Result<(Count, Option<Autoscale>), Located> {
    const WANTED: &str = "a whole number or \"global\"";
    if value.is_table() {
        return autoscale(&value.table()?).map(|rule| (Count::Fixed(rule.min), Some(rule)));
    }
    match value.scalar(WANTED)?.as_str() {
        "global" => Ok((Count::Global, None)),
        text if text.starts_with(char::is_alphabetic) => Err(value.expected(WANTED)),
        _ => Ok((Count::Fixed(value.whole_number(MAX_REPLICAS)?), None)),
    }
}

fn autoscale(table: &Table) -> Result<Autoscale, Located> {
    Ok(Autoscale {
        min: table.read("min", |value| value.whole_number(MAX_REPLICAS))?.unwrap_or(1),
        max: table.required("max")?.whole_number(MAX_REPLICAS)?,
        cpu: table.read("cpu", Value::amount)?,
        in_flight: table.read("in_flight", |value| value.whole_number(1_000_000))?,
        up_after: table.amount_or("up_after", Period::seconds(30))?,
        down_after: table.amount_or("down_after", Period::seconds(300))?,
    })
}

fn canary(value: &Value) -> Result<Canary, Located> {
    let usual = Canary {
        traffic: Share(100_000),
        replicas: 1,
        max_errors: Share(20_000),
        min_requests: 50,
        promote_after: None,
    };
    if !value.is_table() {
        return Ok(Canary { traffic: value.amount()?, ..usual });
    }
    let table = value.table()?;
    let number = |key, most| table.read(key, |value| value.whole_number(most));
    Ok(Canary {
        traffic: table.amount_or("traffic", usual.traffic)?,
        replicas: number("replicas", MAX_REPLICAS)?.unwrap_or(usual.replicas),
        max_errors: table.amount_or("max_errors", usual.max_errors)?,
        min_requests: number("min_requests", 1_000_000_000)?.unwrap_or(usual.min_requests),
        promote_after: table.read("promote_after", Value::amount)?,
    })
}

fn update(value: &Value) -> Result<UpdatePolicy, Located> {
    let table = value.table()?;
    let amount = |key| table.read(key, |value| value.whole_number(MAX_REPLICAS));
    let default = UpdatePolicy::default();
    Ok(UpdatePolicy {
        surge: amount("surge")?.unwrap_or(default.surge),
        unavailable: amount("unavailable")?.unwrap_or(default.unavailable),
        deadline: table.amount_or("deadline", default.deadline)?,
        canary: table.read("canary", canary)?,
    })
}
