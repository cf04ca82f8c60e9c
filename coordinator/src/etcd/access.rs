//! How a coordinator reaches etcd: `etcd.toml` in its state folder. Without one, its store is SQLite.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use files::disk::{self, Survives};
use reqwest::{Certificate, Client, Identity, Url, redirect};
use serde::{Deserialize, Serialize};
use shared::api::coordinators::EtcdAccess;
use shared::base::text::quoted;
use shared::spec::secret::Opaque;
use transport::client::address_list::Addresses;

pub const FILE: &str = "etcd.toml";
const FORMAT: u32 = 1;
const MAX_ENDPOINTS: usize = 16;
const MAX_PREFIX_BYTES: usize = 128;

/// The paths are relative to the state folder.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    format: u32,
    endpoints: Vec<String>,
    prefix: String,
    ca: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
}

pub fn load(dir: &Path) -> anyhow::Result<Option<EtcdAccess>> {
    let load = || {
        let text = match fs::read_to_string(dir.join(FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read?,
        };
        let Stored { format, endpoints, prefix, ca, certificate, key } = toml::from_str(&text)?;
        ensure!(format <= FORMAT, "it has format {format}, from a newer Tidewall");
        let read = |file: PathBuf| {
            let bytes = fs::read(dir.join(&file));
            anyhow::Ok(Opaque(bytes.with_context(|| file.display().to_string())?.into()))
        };
        let [ca, certificate, key] = [ca, certificate, key].map(|file| file.map(read).transpose());
        Ok(Some(EtcdAccess { endpoints, prefix, ca: ca?, certificate: certificate?, key: key? }))
    };
    load().with_context(|| format!("cannot use {}", dir.join(FILE).display()))
}

/// The files, with [`FILE`] last.
pub fn files(access: &EtcdAccess) -> anyhow::Result<Vec<(String, Opaque)>> {
    let mut files = Vec::new();
    let mut add = |name: &str, content: &Option<Opaque>| {
        files.push((name.to_owned(), content.clone()?));
        Some(PathBuf::from(name))
    };
    let stored = Stored {
        format: FORMAT,
        endpoints: access.endpoints.clone(),
        prefix: access.prefix.clone(),
        ca: add("etcd-ca.pem", &access.ca),
        certificate: add("etcd.pem", &access.certificate),
        key: add("etcd.key", &access.key),
    };
    files.push((FILE.into(), Opaque(toml::to_string(&stored)?.into_bytes().into())));
    Ok(files)
}

pub fn save(dir: &Path, access: &EtcdAccess) -> anyhow::Result<()> {
    let write = |(name, content): (String, Opaque)| {
        disk::replace(&dir.join(name), &content.0, Survives::PowerLoss)
    };
    files(access)?.into_iter().try_for_each(write)
}

fn endpoint(text: &str, access: &EtcdAccess) -> anyhow::Result<String> {
    let url = Url::parse(text.trim()).ok().filter(|url| {
        matches!(url.scheme(), "http" | "https")
            && url.as_str().trim_end_matches('/') == url.origin().ascii_serialization()
    });
    let url = url.with_context(|| {
        format!("{} is not an etcd URL, such as https://10.0.0.1:2379", quoted(text))
    })?;
    match (url.scheme(), &access.ca) {
        ("https", None) => bail!("{url} needs the certificate of etcd's CA"),
        ("http", Some(_)) => bail!("{url} does not use TLS, though a CA is given"),
        _ => Ok(url.origin().ascii_serialization()),
    }
}

/// Checks all that can be without a call.
pub(super) fn client(access: &EtcdAccess) -> anyhow::Result<(Client, Addresses)> {
    let prefix = &access.prefix;
    ensure!(
        prefix.len() <= MAX_PREFIX_BYTES
            && prefix.ends_with('/')
            && prefix.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_./".contains(&b)),
        "{} is not a valid prefix: use up to {MAX_PREFIX_BYTES} of A-Z, a-z, 0-9 and \"-_./\", \
         ending in \"/\"",
        quoted(prefix)
    );
    let mut endpoints = Vec::new();
    for text in &access.endpoints {
        let url = endpoint(text, access)?;
        ensure!(!endpoints.contains(&url), "{url} is given twice");
        ensure!(endpoints.len() < MAX_ENDPOINTS, "there are over {MAX_ENDPOINTS} etcd URLs");
        endpoints.push(url);
    }
    let endpoints = Addresses::any_of(endpoints).context("no URL of etcd is given")?;

    // reqwest panics unless the process has its cryptography installed.
    transport::pki::tls::provider();
    let roots = |ca: &Opaque| Certificate::from_pem_bundle(&ca.0).ok().filter(|it| !it.is_empty());
    let roots = access.ca.as_ref().map_or(Some(Vec::new()), roots);
    let builder = Client::builder()
        .http1_only()
        .no_proxy()
        .redirect(redirect::Policy::none())
        .connect_timeout(super::CALL_TIMEOUT)
        .tls_certs_only(roots.context("etcd's CA is not a certificate in PEM")?);
    let builder = match (&access.certificate, &access.key) {
        (None, None) => builder,
        (Some(certificate), Some(key)) => {
            let identity = Identity::from_pem(&[&*certificate.0, b"\n", &key.0].concat());
            builder.identity(identity.context("the certificate or key for etcd is not in PEM")?)
        }
        _ => bail!("a certificate for etcd and its key go together"),
    };
    Ok((builder.build().context("cannot use the certificates for etcd")?, endpoints))
}
