//! A `[group.NAME]` table.

use super::source::Located;
use super::value::{Table, Value};
use crate::base::schedule::Window;
use crate::spec::group::{GroupSpec, MAX_GROUP_SIZE, Reboot, Recycle, ScaleDown};

pub fn read(value: &Value) -> Result<GroupSpec, Located> {
    let table = value.table().map_err(|_| value.expected("a table such as [group.web]"))?;
    let count = |key| table.read(key, |value| value.whole_number(MAX_GROUP_SIZE));
    let (default, recycle) = (GroupSpec::default(), recycle(&table)?);
    let spec = GroupSpec {
        min: count("min")?.unwrap_or(default.min),
        max: count("max")?,
        removals: count("removals")?.unwrap_or(default.removals),
        deadline: table.amount_or("deadline", default.deadline)?,
        back_off: table.amount_or("back_off", default.back_off)?,
        scale_down: table.read("scale_down", scale_down)?,
        reboot: reboot(&table, recycle.window.as_ref())?,
        recycle,
    };
    table.locate(spec.check())?;
    Ok(spec)
}

fn flag(table: &Table, key: &str) -> Result<bool, Located> {
    Ok(table.read(key, Value::boolean)?.unwrap_or(false))
}

fn scale_down(value: &Value) -> Result<ScaleDown, Located> {
    let table = value.table()?;
    let default = ScaleDown::default();
    let after = table.amount_or("after", default.after)?;
    let unless_false = |value: &Value| match value.boolean() {
        Ok(false) => Ok(None),
        _ => value.amount().map(Some),
    };
    Ok(ScaleDown {
        below: table.amount_or("below", default.below)?,
        after,
        lost_after: table.read("lost_after", unless_false)?.unwrap_or(default.lost_after),
        headroom: table.amount_or("headroom", default.headroom)?,
        cool_down: table.amount_or("cool_down", after)?,
        discount_global: flag(&table, "discount_global")?,
        recommend: flag(&table, "recommend")?,
    })
}

fn window(table: &Table) -> Result<Option<Window>, Located> {
    match (table.read("window", Value::parsed)?, table.read("timezone", Value::parsed)?) {
        (None, Some(_)) => Err(table.blame("timezone", "it needs a `window` beside it")),
        (pattern, zone) => Ok(pattern.map(|pattern| Window { pattern, zone })),
    }
}

fn recycle(group: &Table) -> Result<Recycle, Located> {
    let table = group.section("recycle")?;
    let default = Recycle::default();
    Ok(Recycle {
        older_than: table.read("older_than", Value::amount)?,
        jitter: table.amount_or("jitter", default.jitter)?,
        outdated: flag(&table, "outdated")?,
        surge: table.amount_or("surge", default.surge)?,
        unavailable: table.amount_or("unavailable", default.unavailable)?,
        window: window(&table)?,
        grace: table.amount_or("grace", default.grace)?,
        recommend: flag(&table, "recommend")?,
    })
}

fn reboot(group: &Table, usual: Option<&Window>) -> Result<Reboot, Located> {
    let table = group.section("reboot")?;
    Ok(Reboot {
        command: table
            .read("command", |value| value.words("[\"apt-get\", \"-y\", \"upgrade\"]"))?
            .unwrap_or_default(),
        when_required: flag(&table, "when_required")?,
        stop_persistent: flag(&table, "stop_persistent")?,
        window: window(&table)?.or(usual.cloned()),
    })
}
