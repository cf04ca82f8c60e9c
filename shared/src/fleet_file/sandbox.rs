//! The keys of a container that have Compose's names, in each of the forms that Compose gives them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::str::FromStr;

use super::shape::Shape::*;
use super::shape::{Key, Shape};
use super::source::Located;
use super::value::{Table, Value};
use crate::base::text::{Invalid, quoted};
use crate::base::units::Size;
use crate::invalid;
use crate::spec::sandbox::devices::{Device, GpuChoice, GpuRequest};
use crate::spec::sandbox::kernel::{Sysctl, SysctlValue, Ulimit};
use crate::spec::sandbox::network::ExtraHost;
use crate::spec::sandbox::{NameSpace, Sandbox};

/// Services and jobs take them all, and each needs an `image`.
#[rustfmt::skip]
pub const KEYS: &[Key] = &[
    Key("working_dir", Text, "Replaces the image's WORKDIR."),
    Key("hostname", Text, "The container's name for itself."),
    Key("shm_size", Amount, "The size of /dev/shm."),
    Key("ulimits", Named(&Either(&[Scalar, Keys(&[
        Key("soft", Scalar, "What the program starts with."),
        Key("hard", Scalar, "What it may raise that to."),
    ])])), "Limits such as `nofile`; -1 is none."),
    Key("tmpfs", OneOrList(&Text), "Folders in memory, such as \"/run\" or \"/tmp:size=64m\"."),
    Key("read_only", Flag, "The image's files cannot be written to."),
    Key("sysctls", Either(&[OneOrList(&Text), Named(&Scalar)]), "The container's own kernel tunables."),
    Key("cap_add", OneOrList(&Text), "Capabilities to add to Docker's defaults."),
    Key("cap_drop", OneOrList(&Text), "Capabilities to take from them, or \"ALL\"."),
    Key("devices", OneOrList(&Either(&[Text, Keys(&[
        Key("source", Text, "The host's device."),
        Key("target", Text, "Where the container finds it."),
        Key("permissions", Text, "Some of r, w and m."),
    ])])), "The host's devices, such as \"/dev/dri\"."),
    Key("gpus", OneOrList(&Either(&[Scalar, GPUS])), "\"all\", a number, or requests."),
    Key("privileged", Flag, "Gives it every capability and every device of the host."),
    Key("security_opt", OneOrList(&Text), "Such as \"no-new-privileges\" or \"apparmor=unconfined\"."),
    Key("group_add", OneOrList(&Scalar), "Further groups of its user."),
    Key("extra_hosts", Either(&[OneOrList(&Text), Named(&OneOrList(&Text))]), "Lines for /etc/hosts, as NAME=ADDRESS."),
    Key("dns", OneOrList(&Text), "The addresses of its name servers."),
    Key("pid", Text, "\"host\" shows it the host's processes."),
    Key("network_mode", Text, "\"host\" puts it on the host's network, in place of \"bridge\"."),
    Key("tty", Flag, "Gives the program a terminal."),
    Key("stdin_open", Flag, "Keeps the program's input open."),
];

#[rustfmt::skip]
const GPUS: Shape = Keys(&[
    Key("count", Scalar, "A number, or \"all\"."),
    Key("device_ids", OneOrList(&Scalar), "Certain GPUs, in place of `count`."),
    Key("driver", Text, "Such as \"nvidia\"."),
    Key("capabilities", OneOrList(&Text), "Such as \"compute\" or \"video\"."),
    Key("options", Named(&Scalar), "For the driver."),
]);

pub fn read(table: &Table) -> Result<Sandbox, Located> {
    let flag = |key| Ok::<_, Located>(table.read(key, Value::boolean)?.unwrap_or(false));
    let space = |key, own| table.read(key, |value| name_space(value, own));
    let ulimits = table.entries("ulimits")?;
    let ulimits = ulimits.iter().map(|value| Ok((value.parsed_key()?, ulimit(value)?)));
    Ok(Sandbox {
        working_dir: table.read("working_dir", Value::parsed)?,
        hostname: table.read("hostname", Value::parsed)?,
        shm_size: table.read("shm_size", bytes)?,
        ulimits: ulimits.collect::<Result<_, Located>>()?,
        tmpfs: pairs(table, "tmpfs", ':')?,
        read_only: flag("read_only")?,
        sysctls: sysctls(table)?,
        cap_add: table.each("cap_add", Value::parsed)?.into_iter().collect(),
        cap_drop: table.each("cap_drop", Value::parsed)?.into_iter().collect(),
        devices: table.each("devices", device)?,
        gpus: table.each("gpus", gpus)?,
        privileged: flag("privileged")?,
        security_opt: table.each("security_opt", Value::parsed)?,
        group_add: table.each("group_add", Value::amount)?.into_iter().collect(),
        extra_hosts: extra_hosts(table)?,
        dns: table.each("dns", address)?,
        pid: space("pid", "private")?.unwrap_or_default(),
        network_mode: space("network_mode", "bridge")?.unwrap_or_default(),
        tty: flag("tty")?,
        stdin_open: flag("stdin_open")?,
    })
}

/// Reads a text that is made from `value`, or is a part of it.
fn within<T: FromStr<Err = Invalid>>(value: &Value, text: &str) -> Result<T, Located> {
    text.parse().map_err(|problem| value.blame(problem))
}

/// Compose takes a bare number as bytes.
fn bytes(value: &Value) -> Result<Size, Located> {
    let text = value.scalar("a size")?;
    let unit = if text.parse::<u64>().is_ok() { "B" } else { "" };
    within(value, &format!("{text}{unit}"))
}

fn ulimit(value: &Value) -> Result<Ulimit, Located> {
    if !value.is_table() {
        return value.amount().map(|both| Ulimit { soft: both, hard: both });
    }
    let table = value.table()?;
    Ok(Ulimit { soft: table.required("soft")?.amount()?, hard: table.required("hard")?.amount()? })
}

/// A list of texts, each a name with what follows `separator`.
fn pairs<Name, Rest>(
    table: &Table,
    key: &str,
    separator: char,
) -> Result<BTreeMap<Name, Rest>, Located>
where
    Name: FromStr<Err = Invalid> + Ord,
    Rest: FromStr<Err = Invalid>,
{
    let mut pairs = BTreeMap::new();
    table.each(key, |value| {
        let text = value.string()?;
        let (name, rest) = text.split_once(separator).unwrap_or((&text, ""));
        match pairs.insert(within(value, name.trim())?, within(value, rest.trim())?) {
            Some(_) => Err(value.blame(format_args!("{} is listed twice", quoted(name)))),
            None => Ok(()),
        }
    })?;
    Ok(pairs)
}

/// To TOML, a name with dots and no quotes is a table.
fn refuse_dotted_name(entry: &Value, example: &str) -> Result<(), Located> {
    if entry.is_table() {
        return Err(
            entry.blame_key(format_args!("put a name with dots in quotes, as in {example}"))
        );
    }
    Ok(())
}

fn sysctls(table: &Table) -> Result<BTreeMap<Sysctl, SysctlValue>, Located> {
    if !table.get("sysctls").is_some_and(|value| value.is_table()) {
        return pairs(table, "sysctls", '=');
    }
    let sysctl = |entry: &Value| {
        refuse_dotted_name(entry, "\"net.core.somaxconn\" = 1024")?;
        Ok((entry.parsed_key()?, entry.amount()?))
    };
    table.entries("sysctls")?.iter().map(sysctl).collect()
}

fn extra_hosts(table: &Table) -> Result<Vec<ExtraHost>, Located> {
    let Some(named) = table.get("extra_hosts").filter(Value::is_table) else {
        return table.each("extra_hosts", Value::parsed);
    };
    let (named, mut hosts) = (named.table()?, Vec::new());
    for entry in named.values() {
        refuse_dotted_name(&entry, "\"db.example.com\" = \"10.0.0.5\"")?;
        let name = entry.key();
        hosts.extend(
            named.each(name, |it| within::<ExtraHost>(it, &format!("{name}={}", it.string()?)))?,
        );
    }
    Ok(hosts)
}

fn address(value: &Value) -> Result<IpAddr, Located> {
    let text = value.string()?;
    text.parse().map_err(|_| value.blame(invalid!("{} is not an IP address", quoted(&text))))
}

fn device(value: &Value) -> Result<Device, Located> {
    if !value.is_table() {
        return value.parsed();
    }
    let table = value.table()?;
    let parts = [
        Some(table.required("source")?.string()?),
        table.read("target", Value::string)?,
        table.read("permissions", Value::string)?,
    ];
    within(value, &parts.into_iter().flatten().collect::<Vec<_>>().join(":"))
}

fn gpus(value: &Value) -> Result<GpuRequest, Located> {
    if !value.is_table() {
        return Ok(GpuRequest { which: value.amount()?, ..GpuRequest::default() });
    }
    let table = value.table()?;
    let which = match (table.get("count"), table.get("device_ids")) {
        (Some(_), Some(ids)) => return Err(ids.blame("give `count` or `device_ids`, not both")),
        (Some(count), None) => count.amount()?,
        (None, Some(_)) => {
            GpuChoice::Ids(table.each("device_ids", Value::amount)?.into_iter().collect())
        }
        (None, None) => GpuChoice::All,
    };
    let options = table.entries("options")?;
    let options = options.iter().map(|entry| Ok((entry.parsed_key()?, entry.amount()?)));
    let mut request = GpuRequest {
        which,
        driver: table.read("driver", Value::parsed)?,
        capabilities: table.each("capabilities", Value::parsed)?.into_iter().collect(),
        options: options.collect::<Result<_, Located>>()?,
    };
    request.capabilities.remove("gpu");
    Ok(request)
}

fn name_space(value: &Value, own: &str) -> Result<NameSpace, Located> {
    match value.string()?.as_str() {
        "host" => Ok(NameSpace::Host),
        text if text == own => Ok(NameSpace::Own),
        text => Err(value.blame(format_args!("{} is not \"host\" or \"{own}\"", quoted(text)))),
    }
}
