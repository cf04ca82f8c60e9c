//! The node's WireGuard key. It is made here, and its private half goes nowhere but to `wg`.

use std::path::Path;

use files::disk::{self, Survives};
use serde::{Deserialize, Serialize};
use shared::wire::mesh::PublicKey;

use super::peers::Device;
use crate::program::output_of;

const KEY_FILE: &str = "key.json";

/// There is no `Debug`, because of the private half.
#[derive(Serialize, Deserialize)]
pub struct Key {
    private: String,
    pub public: PublicKey,
}

impl Key {
    /// One that is lost or damaged is made anew, and the other nodes then learn of that one.
    pub async fn of(dir: &Path) -> anyhow::Result<Self> {
        static MAKING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let (_turn, file) = (MAKING.lock().await, dir.join(KEY_FILE));
        match disk::load(&file) {
            Ok(Some(key)) => return Ok(key),
            Ok(None) => {}
            Err(error) if error.chain().any(|it| it.is::<std::io::Error>()) => return Err(error),
            Err(_) => tracing::warn!("{} is damaged, so the node gets a new key", file.display()),
        }
        let private = output_of("wg", &["genkey"], "").await?.trim().to_owned();
        let public = output_of("wg", &["pubkey"], &private).await?.trim().parse()?;
        let key = Self { private, public };
        disk::create_private_dir(dir)?;
        disk::save(&file, &key, Survives::PowerLoss)?;
        Ok(key)
    }

    /// Empty if the device has it all: setting the port again would drop the packets on their way.
    pub(super) fn section_for(&self, device: &Device, port: u16) -> String {
        if device.is_own(&self.public, port) {
            return String::new();
        }
        format!("[Interface]\nPrivateKey = {}\nListenPort = {port}\n", self.private)
    }
}
