//! A service's `health` key.

use super::command;
use super::interpolate::Names;
use super::source::Located;
use super::value::{Table, Value};
use crate::spec::service::{Health, Probe, Role, StatusRange};

pub fn read(value: &Value, role: Role, names: &Names) -> Result<Health, Located> {
    let default = Health::default_for(role);
    if value.is_string() {
        let probe = Probe::Http { path: value.parsed()?, host: None, status: StatusRange::SUCCESS };
        return Ok(Health { probe, ..default });
    }
    let table =
        value.table().map_err(|_| value.expected("a path such as \"/healthz\", or a table"))?;
    Ok(Health {
        probe: probe(&table, names)?,
        interval: table.amount_or("interval", default.interval)?,
        timeout: table.amount_or("timeout", default.timeout)?,
        min_uptime: table.amount_or("min_uptime", default.min_uptime)?,
        restart_after: table
            .read("restart_after", Value::time_or_false)?
            .unwrap_or(default.restart_after),
    })
}

fn probe(table: &Table, names: &Names) -> Result<Probe, Located> {
    if table.read("image", Value::boolean)? == Some(true) {
        let other =
            ["path", "command", "host", "status"].into_iter().find_map(|key| table.get(key));
        return other.map_or(Ok(Probe::Image), |it| {
            Err(it.blame("with `image`, the image says how it is checked"))
        });
    }
    let Some(path) = table.get("path") else {
        if let Some(value) = table.get("host").or(table.get("status")) {
            return Err(value.blame("this belongs to an HTTP check, which needs a `path`"));
        }
        let command = table.read("command", |value| command::read(value, names))?;
        return Ok(command.map_or(Probe::Implicit, |command| Probe::Command { command }));
    };
    if let Some(value) = table.get("command") {
        return Err(value.blame("a check has a `path` or a `command`, not both"));
    }
    Ok(Probe::Http {
        path: path.parsed()?,
        host: table.read("host", Value::parsed)?,
        status: table.read("status", status)?.unwrap_or(StatusRange::SUCCESS),
    })
}

fn status(value: &Value) -> Result<StatusRange, Located> {
    const WANTED: &str = "a status such as 204, or a range such as \"200-399\"";
    let text = value.scalar(WANTED)?;
    let (first, last) = text.split_once('-').unwrap_or((&text, &text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) => Ok(StatusRange { first, last }),
        _ => Err(value.blame(format_args!("expected {WANTED}"))),
    }
}
