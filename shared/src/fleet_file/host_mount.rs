//! The `mounts` key of a service or a job.

use super::shape::Key;
use super::shape::Shape::*;
use super::source::Located;
use super::value::{Table, Value};
use crate::spec::host_mount::{HostMount, HostMounts};

#[rustfmt::skip]
pub const KEY: Key = Key("mounts", Named(&Either(&[Text, Keys(&[
    Key("host_path", Text, "What the host has. It is never created or deleted."),
    Key("read_only", Flag, "A container cannot write to it."),
])])), "The host's folders, files or sockets, by where the replica finds them. It stays stateless.");

pub fn read(table: &Table) -> Result<HostMounts, Located> {
    let mut mounts = HostMounts::new();
    for value in table.entries("mounts")? {
        if mounts.insert(value.parsed_key()?, mount(&value)?).is_some() {
            return Err(value.blame_key("this path is listed twice"));
        }
    }
    Ok(mounts)
}

fn mount(value: &Value) -> Result<HostMount, Located> {
    if !value.is_table() {
        return Ok(HostMount { host_path: value.parsed()?, read_only: false });
    }
    let table = value.table()?;
    Ok(HostMount {
        host_path: table.required("host_path")?.parsed()?,
        read_only: table.read("read_only", Value::boolean)?.unwrap_or(false),
    })
}
