//! Flags and value parsers that several commands share.

use std::path::PathBuf;

use clap::Args;
use shared::base::ids::{ServiceName, Slot};

pub fn pair<K: std::str::FromStr<Err: ToString>, V: std::str::FromStr<Err: ToString>>(
    text: &str,
) -> Result<(K, V), String> {
    let (key, value) =
        text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((
        key.parse().map_err(|why: K::Err| why.to_string())?,
        value.parse().map_err(|why: V::Err| why.to_string())?,
    ))
}

#[derive(Args, Clone)]
pub struct Vars {
    /// A value for ${var.NAME} in the fleet file; may be repeated
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = pair::<String, String>)]
    pub vars: Vec<(String, String)>,
}

#[derive(Args)]
pub struct FileFlags {
    #[arg(default_value = "fleet.toml")]
    pub file: PathBuf,
    #[command(flatten)]
    pub vars: Vars,
}

/// A service, or one of its slots.
#[derive(Clone)]
pub struct ServiceOrSlot {
    pub service: ServiceName,
    pub slot: Option<Slot>,
}

pub fn service_or_slot(text: &str) -> Result<ServiceOrSlot, String> {
    let (service, slot) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
    let slot = slot.map(|slot| slot.parse().map(Slot)).transpose();
    Ok(ServiceOrSlot {
        service: service.parse().map_err(|why: shared::base::text::Invalid| why.0)?,
        slot: slot.map_err(|_| "expected SERVICE or SERVICE/SLOT, such as web/1")?,
    })
}
