//! The keys of a service that tie it to nodes: `placement`, `limits` and `volumes`.

use std::collections::{BTreeMap, BTreeSet};

use super::source::Located;
use super::value::{Table, Value};
use crate::base::ids::VolumeName;
use crate::spec::placement::Placement;
use crate::spec::service::Limits;
use crate::spec::volume::Mount;

pub fn placement(service: &Table) -> Result<Placement, Located> {
    let table = service.section("placement")?;
    let labels = table.entries("labels")?;
    let label = |value: &Value| Ok((value.parsed_key()?, value.amount()?));
    let mut nodes = BTreeSet::new();
    table.each("nodes", |value| {
        let is_new = nodes.insert(value.parsed()?);
        if is_new { Ok(()) } else { Err(value.blame("this node is listed twice")) }
    })?;
    if nodes.is_empty() && table.get("nodes").is_some() {
        return Err(table.blame("nodes", "an empty list would permit no node"));
    }
    Ok(Placement {
        labels: labels.iter().map(label).collect::<Result<_, _>>()?,
        nodes,
        spread: table.read("spread", Value::parsed)?,
    })
}

pub fn limits(service: &Table) -> Result<Limits, Located> {
    let table = service.section("limits")?;
    Ok(Limits {
        cpu: table.read("cpu", Value::amount)?,
        memory: table.read("memory", Value::amount)?,
        pids: table.read("pids", |value| value.whole_number(Limits::MAX_PIDS))?,
    })
}

pub fn volumes(service: &Table) -> Result<BTreeMap<VolumeName, Mount>, Located> {
    let entries = service.entries("volumes")?;
    entries.iter().map(|value| Ok((value.parsed_key()?, mount(value)?))).collect()
}

fn mount(value: &Value) -> Result<Mount, Located> {
    if !value.is_table() {
        return Ok(Mount { at: value.parsed()?, host_path: None });
    }
    let table = value.table()?;
    Ok(Mount {
        at: table.required("at")?.parsed()?,
        host_path: table.read("host_path", Value::parsed)?,
    })
}
