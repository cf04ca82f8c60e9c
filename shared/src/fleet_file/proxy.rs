//! The `[proxy]` table.

use std::num::NonZeroU16;

use super::source::Located;
use super::value::{Table, Value};
use super::{Attachments, decode};
use crate::base::text::{Invalid, quoted};
use crate::spec::edge::{Certificate, MAX_MAP_SIZE, OwnMap, ProxySpec, Snippets};
use crate::spec::settings::Listen;

pub fn read(value: &Value, attachments: &mut dyn Attachments) -> Result<ProxySpec, Located> {
    let table = value.table()?;
    let default = ProxySpec::default();
    let certificates = table.each("certificates", |value| certificate(value, attachments))?;
    let acme = table.read("acme", |value| super::acme::read(value, attachments))?;
    let standard_https = (acme.is_some() || !certificates.is_empty()).then(|| Listen::any(443));
    let timeouts = table.section("timeouts")?;
    let drain = table.section("drain")?;
    let snippets = table.section("snippets")?;
    let maps = table.read("maps", Value::table)?.iter().flat_map(Table::values).collect::<Vec<_>>();
    let mut spec = ProxySpec {
        http: table.amount_or("http", default.http)?,
        https: table.read("https", Value::amount)?.or(standard_https),
        certificates,
        acme,
        trusted_proxies: table.each("trusted_proxies", Value::parsed)?,
        proxy_protocol: table.read("proxy_protocol", Value::boolean)?.unwrap_or(false),
        redirect_port: table.read("redirect_port", port)?,
        ipv4_only: table.read("ipv6", Value::boolean)? == Some(false),
        client_timeout: timeouts.amount_or("client", default.client_timeout)?,
        request_timeout: timeouts.amount_or("request", default.request_timeout)?,
        keep_alive_timeout: timeouts.amount_or("keep_alive", default.keep_alive_timeout)?,
        snippets: Snippets {
            global: snippets.read("global", Value::parsed)?,
            defaults: snippets.read("defaults", Value::parsed)?,
            frontend: snippets.read("frontend", Value::parsed)?,
        },
        maps: maps.iter().map(|value| map(value, attachments)).collect::<Result<_, _>>()?,
        ready_path: table.read("ready_path", Value::parsed)?,
        before_drain: table.read("before_drain", hook)?.unwrap_or_default(),
        after_return: table.read("after_return", hook)?.unwrap_or_default(),
        drain_quiet: drain.amount_or("quiet", default.drain_quiet)?,
        drain_deadline: drain.amount_or("deadline", default.drain_deadline)?,
    };
    spec.maps.sort_by(|a, b| a.file.cmp(&b.file));
    table.locate(spec.check())?;
    Ok(spec)
}

fn certificate(value: &Value, attachments: &mut dyn Attachments) -> Result<Certificate, Located> {
    let (chain, key) = if value.is_table() {
        let table = value.table()?;
        (table.required("certificate")?.string()?, table.read("key", Value::string)?)
    } else {
        (value.string()?, None)
    };
    attachments.certificate(&chain, key.as_deref()).map_err(|problem| value.blame(problem))
}

fn port(value: &Value) -> Result<NonZeroU16, Located> {
    value.scalar("a port")?.trim().parse().map_err(|_| value.blame("use 1 to 65535"))
}

fn hook(value: &Value) -> Result<Vec<String>, Located> {
    value.words("[\"/usr/local/bin/move-address\"]")
}

fn map(value: &Value, attachments: &mut dyn Attachments) -> Result<OwnMap, Located> {
    let file =
        format!("{}.map", value.key()).parse().map_err(|problem: Invalid| value.blame(problem))?;
    let mut from_file = |value: &Value| {
        let path = value.string()?;
        let bytes =
            attachments.file(&path, MAX_MAP_SIZE).map_err(|problem| value.blame(problem))?;
        let text = decode::to_text(&path, &bytes).map_err(|problem| value.blame(problem))?;
        text.parse().map_err(|problem| value.blame(format_args!("{path}: {problem}")))
    };
    if !value.is_table() {
        return Ok(OwnMap { file, text: from_file(value)?, ordered: true });
    }
    let table = value.table()?;
    let text = match (table.get("file"), table.get("entries")) {
        (Some(path), None) => from_file(&path)?,
        (None, Some(entries)) => {
            let lines: Result<String, _> = entries.table()?.values().iter().map(entry).collect();
            lines?.parse().map_err(|problem: Invalid| entries.blame(problem))?
        }
        _ => return Err(value.blame("a map has either `file` or `entries`")),
    };
    Ok(OwnMap { file, text, ordered: table.read("ordered", Value::boolean)?.unwrap_or(true) })
}

fn entry(value: &Value) -> Result<String, Located> {
    let (key, text) =
        (value.key(), value.scalar("a single value (put quotes around a key with dots)")?);
    if key.is_empty()
        || key.starts_with('#')
        || key.contains(char::is_whitespace)
        || text.contains('\n')
    {
        let problem = format_args!(
            "{} cannot be in a map: a key is one word, and a value one line",
            quoted(key)
        );
        return Err(value.blame(problem));
    }
    Ok(format!("{key} {text}\n"))
}
