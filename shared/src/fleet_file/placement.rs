//! The keys of a service that tie it to nodes: `placement`, `limits` and `volumes`.

use std::collections::{BTreeMap, BTreeSet};

use super::source::Located;
use super::value::{Table, Value};
use crate::base::ids::VolumeName;
use crate::spec::placement::Placement;
use crate::spec::service::Limits;
use crate::spec::volume::Borrowed;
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

#[derive(Default)]
pub struct Volumes {
    pub own: BTreeMap<VolumeName, Mount>,
    pub borrowed: BTreeMap<VolumeName, Borrowed>,
}

pub fn volumes(service: &Table) -> Result<Volumes, Located> {
    let mut volumes = Volumes::default();
    for value in service.entries("volumes")? {
        let name = value.parsed_key()?;
        if !value.is_table() {
            volumes.own.insert(
                name,
                Mount { at: value.parsed()?, host_path: None, read_only: false, from_image: false },
            );
            continue;
        }
        let table = value.table()?;
        let at = table.required("at")?.parsed()?;
        let read_only = table.read("read_only", Value::boolean)?.unwrap_or(false);
        let from_image = table.read("from_image", Value::boolean)?.unwrap_or(false);
        match (table.read("from", Value::parsed)?, table.read("host_path", Value::parsed)?) {
            (Some(_), Some(_)) => return Err(value.blame("give `from` or `host_path`, not both")),
            (Some(from), None) => {
                drop(volumes.borrowed.insert(name, Borrowed { at, from, read_only, from_image }))
            }
            (None, host_path) => {
                drop(volumes.own.insert(name, Mount { at, host_path, read_only, from_image }))
            }
        }
    }
    Ok(volumes)
}
