//! The `[proxy.acme]` table.

use super::Attachments;
use super::source::Located;
use super::value::Value;
use crate::spec::acme::AcmeSpec;

pub fn read(value: &Value, attachments: &mut dyn Attachments) -> Result<AcmeSpec, Located> {
    let table = value.table()?;
    Ok(AcmeSpec {
        email: table.read("email", Value::parsed)?,
        directory: table.read("directory", Value::parsed)?.unwrap_or_default(),
        ca: table.read("ca", |value| {
            attachments.ca_bundle(&value.string()?).map_err(|why| value.blame(why))
        })?,
        renew_before: table.read("renew_before", Value::amount)?,
    })
}
