//! `tidewall cert issue`. The key is made here, and never leaves this host.

use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Args;
use coordinator::{CLIENT_FILE, client_settings};
use files::disk::{self, Survives};
use serde_json::json;
use shared::base::ids::TokenName;
use shared::base::units::Period;
use shared::wire::manual::{AdminCertificate, AdminCertificateRequest};
use transport::pki::ca::{self, CA_FILE};
use transport::routes::coordinator::{GetStatus, IssueAdministrator};

use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;

const FILES: [&str; 5] = [CA_FILE, "admin.pem", "admin.key", "curlrc", CLIENT_FILE];

#[derive(Args)]
pub struct IssueFlags {
    /// With the admin role, which is the only one that a certificate can have
    #[arg(long, required = true)]
    admin: bool,
    /// Its holder, for the audit log and for `cert revoke`
    #[arg(long, default_value = "operator")]
    name: TokenName,
    /// The folder for its files
    #[arg(long, value_name = "DIR", default_value = "tidewall-admin")]
    out: PathBuf,
    /// Up to 365d
    #[arg(long, value_name = "TIME", default_value = "30d")]
    valid_for: Period,
    /// Accepted for scripts; it never asks
    #[arg(long, short, hide = true)]
    yes: bool,
}

fn curl_settings(dir: &Path) -> String {
    let quoted = |name| {
        let path = dir.join(name).to_string_lossy().into_owned();
        path.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
    };
    let [ca, certificate, key] = [FILES[0], FILES[1], FILES[2]].map(quoted);
    // To curl, a colon in this one path begins a password.
    let certificate = certificate.replace(':', r"\\:");
    format!(
        "cacert = \"{ca}\"\ncert = \"{certificate}\"\nkey = \"{key}\"\n\
         noproxy = \"*\"\nsilent\nshow-error\nfail-with-body\n"
    )
}

pub async fn run(
    connection: &Connection,
    flags: IssueFlags,
    output: Output,
) -> Result<(), Failure> {
    let IssueFlags { name, out, valid_for, .. } = flags;
    let dir = std::path::absolute(&out).context("bad --out").map_err(Failure::bad_input)?;
    if let Some(file) = FILES.iter().map(|file| out.join(file)).find(|file| file.exists()) {
        let message =
            format_args!("{} exists already; remove it, or give another --out", file.display());
        return Err(Failure::bad_input(message));
    }
    disk::create_private_dir(&dir).map_err(Failure::bad_input)?;
    let key = ca::new_key()?;
    let request =
        AdminCertificateRequest { name: name.clone(), csr: ca::signing_request(&key)?, valid_for };
    let AdminCertificate { certificate, ca, expires_at } =
        connection.execute(IssueAdministrator::request(&request)).await?;

    let address = connection.addresses().preferred();
    let settings = client_settings(connection.addresses().clone(), Path::new(""));
    let texts = [ca, certificate, key, curl_settings(&dir), settings];
    for (file, text) in FILES.iter().zip(texts) {
        disk::replace(&dir.join(file), text.as_bytes(), Survives::PowerLoss)?;
    }
    output.say(format_args!(
        "The certificate of {name} is in {0}, and lasts until {expires_at}. Try:\n  \
         curl -K {0}/curlrc https://{address}{1}",
        out.display(),
        GetStatus::request().path()
    ));
    let [ca, certificate, key, curlrc, config] =
        FILES.map(|file| dir.join(file).to_string_lossy().into_owned());
    output.document(&json!({
        "name": name, "expires_at": expires_at,
        "ca": ca, "certificate": certificate, "key": key, "curlrc": curlrc, "config": config,
    }));
    Ok(())
}
