//! The keys of a service that concern the proxies.

use super::Attachments;
use super::source::Located;
use super::value::{Table, Value};
use crate::base::text::quoted;
use crate::spec::port::{Port, Ports};
use crate::spec::route::{HttpRoute, Prefix, Route, Tls};
use crate::spec::traffic::{
    BackendTls, DEFAULT_WEIGHT, External, Http2, MAX_RETRIES, MAX_WEIGHT, Protocol, Traffic, Tuning,
};

pub fn read(table: &Table, ports: &Ports) -> Result<Traffic, Located> {
    let default = Tuning::default();
    let timeouts = table.section("timeouts")?;
    Ok(Traffic {
        tuning: Tuning {
            balance: table.read("balance", Value::parsed)?.unwrap_or(default.balance),
            connect_timeout: timeouts.amount_or("connect", default.connect_timeout)?,
            response_timeout: timeouts.amount_or("response", default.response_timeout)?,
            tunnel_timeout: timeouts.amount_or("tunnel", default.tunnel_timeout)?,
            retry_count: table
                .read("retries", |value| value.whole_number(MAX_RETRIES))?
                .unwrap_or(default.retry_count),
        },
        weight: weight(table)?,
        snippet: table.read("snippet", Value::parsed)?,
        protocol: main_protocol(table, ports)?.0,
        sticky: table.read("sticky", Value::boolean)?.unwrap_or(false),
        externals: table.each("external", external)?,
    })
}

/// The service's own key, or that of its main port.
pub fn main_protocol(
    table: &Table,
    ports: &Ports,
) -> Result<(Option<Protocol>, Option<Http2>), Located> {
    let of_port = ports.main().map(Port::protocol).unwrap_or_default();
    match table.read("protocol", protocol)? {
        Some(_) if of_port.0.is_some() => {
            Err(table.blame("protocol", "the first of `ports` has one already"))
        }
        Some((protocol, http2)) => Ok((Some(protocol), http2)),
        None => Ok(of_port),
    }
}

pub fn protocol(value: &Value) -> Result<(Protocol, Option<Http2>), Located> {
    match value.string()?.as_str() {
        "http" => Ok((Protocol::Http, None)),
        "http2" => Ok((Protocol::Http, Some(Http2::Plain))),
        "grpc" => Ok((Protocol::Http, Some(Http2::Grpc))),
        "tcp" => Ok((Protocol::Tcp, None)),
        other => {
            Err(value.blame(format_args!("{} is not one of http, http2, grpc, tcp", quoted(other))))
        }
    }
}

fn weight(table: &Table) -> Result<u16, Located> {
    let weight = table.read("weight", |value| value.whole_number(MAX_WEIGHT.into()))?;
    Ok(weight.map_or(DEFAULT_WEIGHT, |weight| weight as u16))
}

fn external(value: &Value) -> Result<External, Located> {
    let address = |value: &Value| {
        let text = value.string()?;
        text.trim().parse().map_err(|_| {
            value.blame(format_args!(
                "{} is not an IP address and a port such as \"10.0.0.5:8080\"; names are not resolved",
                quoted(&text)
            ))
        })
    };
    if !value.is_table() {
        return Ok(External { address: address(value)?, weight: DEFAULT_WEIGHT });
    }
    let table = value.table()?;
    Ok(External { address: address(&table.required("address")?)?, weight: weight(&table)? })
}

pub fn route(value: &Value, ports: &Ports) -> Result<Route, Located> {
    if !value.is_table() {
        return value.parsed();
    }
    let table = value.table()?;
    let main = ports.main().map(|it| &it.name);
    let port = table.read("port", Value::parsed)?.filter(|it| Some(it) != main);
    if let Some(tcp) = table.read("tcp", Value::amount)? {
        return match table.values().iter().find(|value| !matches!(value.key(), "tcp" | "port")) {
            Some(other) => {
                Err(other
                    .blame("a `tcp` route takes a whole port, and has no other key but `port`"))
            }
            None => Ok(Route::Tcp { tcp, port }),
        };
    }
    let flag = |key| table.read(key, Value::boolean);
    let tls = match (flag("tls")?, flag("redirect")?) {
        (Some(true), Some(false)) => Tls::Offered,
        (Some(true), _) => Tls::Required,
        (_, Some(true)) => return Err(table.blame("redirect", "this needs `tls = true`")),
        _ => Tls::Off,
    };
    Ok(Route::Http(HttpRoute {
        host: table.required("host")?.parsed()?,
        path: table.read("path", Value::parsed)?.unwrap_or_default(),
        prefix: if flag("strip")? == Some(true) { Prefix::Stripped } else { Prefix::Kept },
        tls,
        port,
    }))
}

pub fn backend_tls(
    value: &Value,
    attachments: &mut dyn Attachments,
) -> Result<BackendTls, Located> {
    let table = value.table()?;
    let ca = table.read("ca", |value| {
        attachments.ca_bundle(&value.string()?).map_err(|why| value.blame(why))
    })?;
    if ca.is_some() != table.read("verify", Value::boolean)?.unwrap_or(true) {
        return Err(value.blame("give either a `ca` file to verify with, or `verify = false`"));
    }
    Ok(BackendTls { ca, name: table.read("name", Value::parsed)? })
}
