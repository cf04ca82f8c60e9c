//! A service's `port` and `ports`.

use std::net::SocketAddr;

use super::source::Located;
use super::traffic;
use super::value::{Table, Value};
use crate::base::text::quoted;
use crate::spec::port::{Port, PortKind, Ports};
use crate::spec::service::Role;

pub struct Listening {
    pub role: Role,
    /// That of its main port.
    pub number: Option<u16>,
    pub ports: Ports,
}

impl Listening {
    pub fn unnumbered(role: Role) -> Self {
        Self { role, number: None, ports: Ports::default() }
    }

    fn on(ports: Ports) -> Self {
        let number = ports.main().map(|it| it.number);
        Self { role: if number.is_some() { Role::Server } else { Role::Worker }, number, ports }
    }
}

pub fn read(service: &Table) -> Result<Listening, Located> {
    match (service.get("port"), service.get("ports")) {
        (None, None) => Ok(Listening::unnumbered(Role::Server)),
        (Some(value), None) => only_port(&value, service.get("image").is_some()),
        (Some(value), Some(_)) => Err(value.blame("this is the short form of `ports`; give one")),
        (None, Some(value)) => {
            let table =
                value.table().map_err(|_| value.expected("a table such as { http = 8080 }"))?;
            let ports = Ports(table.values().iter().map(port).collect::<Result<_, _>>()?);
            if ports.is_empty() {
                return Err(value.blame("name a port, or write `port = false` for a worker"));
            }
            Ok(Listening::on(ports))
        }
    }
}

fn only_port(value: &Value, has_image: bool) -> Result<Listening, Located> {
    let text = value.scalar("a port or false")?;
    if !text.trim().starts_with(|c: char| c.is_ascii_digit() || c == '-') {
        return Ok(Listening::unnumbered(if value.boolean()? {
            Role::Server
        } else {
            Role::Worker
        }));
    }
    let number = number(value, &text)?;
    if has_image {
        return Ok(Listening { number: Some(number), ..Listening::unnumbered(Role::Server) });
    }
    let name = "main".parse().map_err(|why| value.blame(why))?;
    Ok(Listening::on(Ports(vec![Port { name, number, kind: PortKind::TCP }])))
}

fn number(value: &Value, text: &str) -> Result<u16, Located> {
    let number = text.trim().parse().ok().filter(|it| *it > 0);
    number
        .ok_or_else(|| value.blame(format_args!("{} is not a port; use 1 to 65535", quoted(text))))
}

fn port(value: &Value) -> Result<Port, Located> {
    let name = value.parsed_key()?;
    if !value.is_table() {
        let text = value.scalar("a port such as 8080 or \"53/udp\"")?;
        let udp = text.trim().strip_suffix("/udp");
        let number = number(value, udp.unwrap_or(text.trim().trim_end_matches("/tcp")))?;
        let kind =
            udp.map_or(PortKind::TCP, |_| PortKind::Udp { address: None, published: number });
        return Ok(Port { name, number, kind });
    }
    let table = value.table()?;
    let given = table.required("port")?;
    let number = number(&given, &given.scalar("a port")?)?;
    let is_udp = table.read("protocol", Value::string)?.is_some_and(|it| it == "udp");
    if let Some(value) = table.get(if is_udp { "optional" } else { "published" }) {
        let why = if is_udp {
            "a UDP port is never checked"
        } else {
            "only UDP is published; give a TCP port a `route`"
        };
        return Err(value.blame(why));
    }
    let kind = if is_udp {
        table
            .read("published", published)?
            .unwrap_or(PortKind::Udp { address: None, published: number })
    } else {
        let (protocol, http2) = table.read("protocol", traffic::protocol)?.unzip();
        let optional = table.read("optional", Value::boolean)?.unwrap_or(false);
        PortKind::Tcp { protocol, http2: http2.flatten(), optional }
    };
    Ok(Port { name, number, kind })
}

fn published(value: &Value) -> Result<PortKind, Located> {
    let text = value.scalar("a port, or an address and a port")?;
    Ok(match text.trim().parse::<SocketAddr>() {
        Ok(at) => PortKind::Udp { address: Some(at.ip()), published: at.port() },
        Err(_) => PortKind::Udp { address: None, published: number(value, &text)? },
    })
}
