//! The `[fleet]` table.

use super::source::Located;
use super::value::Value;
use crate::settings::FleetSpec;

pub fn fleet(value: &Value) -> Result<FleetSpec, Located> {
    let table = value.table()?;
    table.allow(&["lost_after"], &[])?;
    let default = FleetSpec::default();
    let spec = FleetSpec { lost_after: table.amount_or("lost_after", default.lost_after)? };
    table.verdict(spec.check())?;
    Ok(spec)
}
