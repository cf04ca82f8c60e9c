//! The `[backup]` table, and a service's `backup`, `standby` and `max_freeze`.

use std::sync::Arc;

use super::interpolate::Names;
use super::source::Located;
use super::value::{Table, Value};
use super::{command, program};
use crate::base::schedule::Timetable;
use crate::spec::backup::{
    BackupRule, BackupSpec, BackupTable, Copies, DEFAULT_FREEZE, DEFAULT_REFRESH, DEFAULT_SCHEDULE,
    DEFAULT_TRIAL, Keep, MAX_KEPT_BACKUPS, MAX_STANDBYS, StandbyRule,
};

pub fn table(value: &Value) -> Result<BackupTable, Located> {
    if value.boolean().is_ok_and(|is_on| !is_on) {
        return Ok(BackupTable::Off);
    }
    let table = value.table().map_err(|_| value.expected("a table, or false"))?;
    let usual = || DEFAULT_SCHEDULE.parse().map_err(|why| table.blame("schedule", why));
    let spec = BackupSpec {
        repository: table.required("repository")?.parsed()?,
        password: table.required("password")?.parsed()?,
        secrets: program::secrets(&table)?.into_iter().collect(),
        schedule: Timetable {
            pattern: table.read("schedule", Value::parsed)?.map_or_else(usual, Ok)?,
            zone: table.read("timezone", Value::parsed)?,
        },
        keep: table.read("keep", keep)?.unwrap_or_default(),
        trial: table.read("trial", Value::time_or_false)?.unwrap_or(Some(DEFAULT_TRIAL)),
    };
    table.locate(spec.check())?;
    Ok(BackupTable::On(Arc::new(spec)))
}

fn keep(value: &Value) -> Result<Keep, Located> {
    let table = value.table()?;
    let count = |key| {
        table.read(key, |it| it.whole_number(MAX_KEPT_BACKUPS)).map(Option::unwrap_or_default)
    };
    Ok(Keep {
        last: count("last")?,
        hourly: count("hourly")?,
        daily: count("daily")?,
        weekly: count("weekly")?,
        monthly: count("monthly")?,
    })
}

pub fn copies(service: &Table, names: &Names) -> Result<Copies, Located> {
    Ok(Copies {
        standby: service.read("standby", standby)?.filter(|rule| rule.count > 0),
        backup: service.read("backup", |it| rule(it, names))?.unwrap_or(Some(Default::default())),
        max_freeze: service.amount_or("max_freeze", DEFAULT_FREEZE)?,
    })
}

fn standby(value: &Value) -> Result<StandbyRule, Located> {
    if !value.is_table() {
        let count =
            value.boolean().map(Into::into).or_else(|_| value.whole_number(MAX_STANDBYS))?;
        return Ok(StandbyRule { count, every: DEFAULT_REFRESH });
    }
    let table = value.table()?;
    Ok(StandbyRule {
        count: table.read("count", |it| it.whole_number(MAX_STANDBYS))?.unwrap_or(1),
        every: table.amount_or("every", DEFAULT_REFRESH)?,
    })
}

fn rule(value: &Value, names: &Names) -> Result<Option<BackupRule>, Located> {
    if let Ok(is_on) = value.boolean() {
        return Ok(is_on.then(BackupRule::default));
    }
    let table = value.table().map_err(|_| value.expected("a table, or false"))?;
    let command = table.read("command", |it| command::read(it, names))?;
    if command.as_ref().is_some_and(Vec::is_empty) {
        return Err(table.blame("command", "it must name a program"));
    }
    Ok(Some(BackupRule {
        schedule: super::timetable(&table)?,
        command: command.unwrap_or_default(),
    }))
}
