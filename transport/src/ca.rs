//! The fleet's own certificate authority.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName,
    DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKey,
    PublicKeyData, SanType,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use shared::digest::Digest;
use time::{Duration, OffsetDateTime};

use crate::disk::{self, Survives};
use crate::identity::{Credential, Identity};

pub const CA_FILE: &str = "ca.pem";
const KEY_FILE: &str = "ca.key";
const VALIDITY: Duration = Duration::days(3650);
/// So that a host whose clock is behind can use a certificate at once.
const BACKDATING: Duration = Duration::days(1);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pem: String,
    fingerprint: Digest,
}

fn parameters(unit: &str, name: &str) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::OrganizationName, "Tidewall");
    parameters.distinguished_name.push(DnType::OrganizationalUnitName, unit);
    parameters.distinguished_name.push(DnType::CommonName, name);
    let now = OffsetDateTime::now_utc();
    (parameters.not_before, parameters.not_after) = (now - BACKDATING, now + VALIDITY);
    parameters
}

impl Authority {
    pub fn exists_in(dir: &Path) -> bool {
        dir.join(CA_FILE).exists()
    }

    pub fn open_or_create(dir: &Path) -> anyhow::Result<Self> {
        let (certificate, key) = (dir.join(CA_FILE), dir.join(KEY_FILE));
        if !Self::exists_in(dir) {
            let pair = key_pair()?;
            let mut ca = parameters("ca", &format!("fleet CA {:016x}", crate::random_bits()));
            ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            ca.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
            disk::replace(&key, pair.serialize_pem().as_bytes(), Survives::PowerLoss)?;
            disk::replace(
                &certificate,
                ca.self_signed(&pair)?.pem().as_bytes(),
                Survives::PowerLoss,
            )?;
        }
        let load = || -> anyhow::Result<Self> {
            let pem = fs::read_to_string(&certificate)?;
            let issuer =
                Issuer::from_ca_cert_pem(&pem, KeyPair::from_pem(&fs::read_to_string(&key)?)?)?;
            let fingerprint = Digest::of(CertificateDer::from_pem_slice(pem.as_bytes())?);
            Ok(Self { issuer, pem, fingerprint })
        };
        load().with_context(|| {
            format!("cannot load the CA from {} and {KEY_FILE}", certificate.display())
        })
    }

    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// What a join token pins.
    pub fn fingerprint(&self) -> Digest {
        self.fingerprint
    }

    /// A new key with its certificate. `address` is for clients such as curl, which verify by it.
    pub fn issue(
        &self,
        identity: &Identity,
        address: Option<IpAddr>,
    ) -> anyhow::Result<Credential> {
        let key = key_pair()?;
        let certificate = self.certify(identity, address, &key)?;
        Ok(Credential { ca: self.pem.clone(), certificate, key: key.serialize_pem() })
    }

    pub fn sign(
        &self,
        identity: &Identity,
        address: IpAddr,
        request: &SigningRequest,
    ) -> anyhow::Result<String> {
        self.certify(identity, Some(address), &request.0)
    }

    fn certify(
        &self,
        identity: &Identity,
        address: Option<IpAddr>,
        key: &impl PublicKeyData,
    ) -> anyhow::Result<String> {
        let (role, id) = identity.role_and_id();
        let mut leaf = parameters(role, &id);
        leaf.use_authority_key_identifier_extension = true;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        if let Some(name) = identity.server_name() {
            leaf.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
            leaf.subject_alt_names.push(SanType::DnsName(name.try_into()?));
            leaf.subject_alt_names.extend(address.map(SanType::IpAddress));
        }
        Ok(leaf.signed_by(key, &self.issuer)?.pem())
    }
}

/// The public key of a signing request. The names and usages that it asks for are dropped.
pub struct SigningRequest(PublicKey);

impl SigningRequest {
    pub fn parse(pem: &str) -> anyhow::Result<Self> {
        ensure!(pem.len() <= 8192, "the signing request is too long");
        let request =
            CertificateSigningRequestParams::from_pem(pem).context("bad signing request")?;
        Ok(Self(request.public_key))
    }

    pub fn key_digest(&self) -> Digest {
        Digest::of(self.0.der_bytes())
    }
}

pub fn new_key() -> anyhow::Result<String> {
    Ok(key_pair()?.serialize_pem())
}

pub fn signing_request(key: &str) -> anyhow::Result<String> {
    Ok(CertificateParams::default().serialize_request(&KeyPair::from_pem(key)?)?.pem()?)
}

/// On P-256, whose handshakes cost a fraction of those on rcgen's default curve.
fn key_pair() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}
