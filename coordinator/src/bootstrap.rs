//! The first administrator's credential, and the client settings that point to it.

use std::net::SocketAddr;
use std::path::Path;

use transport::ca::{Authority, CA_FILE};
use transport::disk::{self, Survives};
use transport::identity::Identity;

pub const CLIENT_FILE: &str = "client.toml";
const CERTIFICATE_FILE: &str = "admin.pem";
const KEY_FILE: &str = "admin.key";

pub fn write_client_files(
    dir: &Path,
    authority: &Authority,
    address: SocketAddr,
) -> anyhow::Result<()> {
    let write = |name: &str, text: &str| {
        disk::replace(&dir.join(name), text.as_bytes(), Survives::PowerLoss)
    };
    if !dir.join(CERTIFICATE_FILE).exists() {
        let admin = authority.issue(&Identity::Admin("admin".into()), None)?;
        write(KEY_FILE, &admin.key)?;
        write(CERTIFICATE_FILE, &admin.certificate)?;
    }
    let settings = client_settings(address, Path::new(""));
    // It changes only with the address, so most starts need no write.
    if std::fs::read_to_string(dir.join(CLIENT_FILE)).is_ok_and(|old| old == settings) {
        return Ok(());
    }
    write(CLIENT_FILE, &settings)
}

/// The text of a client settings file, for the administrator's credential in `dir`.
pub fn client_settings(address: SocketAddr, dir: &Path) -> String {
    // A JSON string is also a TOML string.
    let path = |name| serde_json::Value::from(dir.join(name).to_string_lossy());
    let (ca, certificate, key) = (path(CA_FILE), path(CERTIFICATE_FILE), path(KEY_FILE));
    format!("coordinator = \"{address}\"\nca = {ca}\ncertificate = {certificate}\nkey = {key}\n")
}
