//! The certificates that proxies serve and trust, read from PEM files as people have them.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use shared::base::digest::Digest;
use shared::base::text;
use shared::base::units::{Period, Size, Timestamp};
use shared::spec::edge::{Certificate, KeyKind, SecretPem};
use shared::spec::service::Artifact;
use shared::spec::traffic::CaBundle;
use x509_parser::prelude::GeneralName;
use x509_parser::public_key::PublicKey;

/// The PEM blocks whose label ends with `label`, without comments, blank lines or carriage returns.
fn blocks(file: &[u8], label: &str) -> String {
    let (mut kept, mut inside) = (String::new(), false);
    let ending = format!("{label}-----");
    for line in text::decode_lossy(file).lines() {
        // Each line, since files that were joined may each begin with a byte-order mark.
        let line = line.trim_start_matches('\u{feff}').trim();
        inside |= line.starts_with("-----BEGIN ") && line.ends_with(&ending);
        if inside && !line.is_empty() {
            kept.extend([line, "\n"]);
        }
        inside &= !line.starts_with("-----END ");
    }
    kept
}

fn chain(pem: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes())
        .collect::<Result<_, _>>()
        .context("a certificate is damaged")?;
    ensure!(!chain.is_empty(), "it holds no certificate in PEM");
    for certificate in &chain {
        x509_parser::parse_x509_certificate(certificate).context("a certificate is damaged")?;
    }
    Ok(chain)
}

pub fn ca_bundle(file: &[u8]) -> anyhow::Result<CaBundle> {
    let pem = blocks(file, "BEGIN CERTIFICATE");
    chain(&pem)?;
    Ok(pem.parse()?)
}

/// Checks that the key belongs to the chain's first certificate. The two files may be the same.
pub fn read(chain_file: &[u8], key_file: &[u8]) -> anyhow::Result<(Certificate, SecretPem)> {
    let (chain_pem, key_pem) =
        (blocks(chain_file, "BEGIN CERTIFICATE"), blocks(key_file, "PRIVATE KEY"));
    let chain = chain(&chain_pem)?;
    ensure!(!key_pem.is_empty(), "it holds no private key; name the key's file with `key`");
    ensure!(
        !key_pem.contains("ENCRYPTED"),
        "the private key has a passphrase; remove it with `openssl pkey`"
    );
    let key =
        PrivateKeyDer::from_pem_slice(key_pem.as_bytes()).context("the private key is damaged")?;
    let key = crate::pki::tls::provider().key_provider.load_private_key(key);
    let key = key.context("the key must be RSA of 2,048 to 4,096 bits, P-256 or P-384")?;
    let (_, leaf) = x509_parser::parse_x509_certificate(&chain[0])?;
    let belongs = key.public_key().is_some_and(|public| *public == *leaf.public_key().raw);
    ensure!(belongs, "the private key does not belong to the first certificate");

    let alternatives = leaf.subject_alternative_name().ok().flatten();
    let alternatives = alternatives.iter().flat_map(|extension| &extension.value.general_names);
    let mut names: Vec<_> = alternatives
        .filter_map(|name| if let GeneralName::DNSName(name) = name { Some(*name) } else { None })
        .collect();
    if names.is_empty() {
        names.extend(leaf.subject().iter_common_name().filter_map(|name| name.as_str().ok()));
    }
    let names: BTreeSet<_> = names.into_iter().filter_map(|name| name.parse().ok()).collect();
    ensure!(!names.is_empty(), "the certificate names no host");

    let pem = chain_pem + &key_pem;
    ensure!(shared::spec::traffic::is_bare_pem(&pem), "the file is not plain PEM");
    let is_rsa = matches!(leaf.public_key().parsed(), Ok(PublicKey::RSA(_)));
    let expiry = Period::seconds(leaf.validity().not_after.timestamp().max(0) as u64);
    let certificate = Certificate {
        pem: Artifact { digest: Digest::of(&pem), size: Size(pem.len() as u64) },
        names,
        key: if is_rsa { KeyKind::Rsa } else { KeyKind::EllipticCurve },
        expires_at: Timestamp::default() + expiry,
    };
    Ok((certificate, SecretPem(pem.into())))
}

/// From when and until when the first certificate is valid.
pub fn validity(pem: &str) -> anyhow::Result<(Timestamp, Timestamp)> {
    let chain = chain(pem)?;
    let validity = x509_parser::parse_x509_certificate(&chain[0])?.1.validity().clone();
    let at = |seconds: i64| Timestamp::default() + Period::seconds(seconds.max(0) as u64);
    Ok((at(validity.not_before.timestamp()), at(validity.not_after.timestamp())))
}

/// The SHA-1 fingerprint of each certificate, in the form that HAProxy lists.
pub fn fingerprints(pem: &str) -> Vec<String> {
    let sha1 =
        |der: CertificateDer| ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, &der);
    CertificateDer::pem_slice_iter(pem.as_bytes())
        .flatten()
        .map(|der| hex::encode_upper(sha1(der)))
        .collect()
}
