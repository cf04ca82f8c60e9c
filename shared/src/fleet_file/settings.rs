//! The `[fleet]` table.

use super::source::Located;
use super::value::Value;
use crate::spec::group::MAX_GROUP_SIZE;
use crate::spec::settings::{FleetSpec, RemovalLimits};

pub fn fleet(value: &Value) -> Result<FleetSpec, Located> {
    let table = value.table()?;
    let default = FleetSpec::default();
    let removals = table.section("removals")?;
    let count = |key| removals.read(key, |value| value.whole_number(MAX_GROUP_SIZE));
    let spec = FleetSpec {
        lost_after: table.amount_or("lost_after", default.lost_after)?,
        allow_from: table.each("allow_from", Value::parsed)?,
        removals: RemovalLimits {
            total: count("total")?.unwrap_or(default.removals.total),
            draining: count("draining")?.unwrap_or(default.removals.draining),
        },
    };
    table.locate(spec.check())?;
    Ok(spec)
}
