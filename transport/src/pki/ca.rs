//! The fleet's own certificate authority.

use std::fs;
use std::net::IpAddr;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, ensure};
use files::disk::{self, Survives};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName,
    DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKey,
    PublicKeyData, SanType,
};
use ring::hmac;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use shared::base::digest::Digest;
use shared::base::ids::NodeId;
use shared::base::units::Period;
use shared::wire::credentials::LONGEST_CERTIFICATE_LIFE;
use time::{Duration, OffsetDateTime};

use super::certificate::Certified;
use super::identity::{Credential, Identity};

pub const CA_FILE: &str = "ca.pem";
pub const KEY_FILE: &str = "ca.key";
pub const DEFAULT_CERTIFICATE_LIFE: Period = Period::seconds(90 * 24 * 3600);
/// So that a host whose clock is behind can use a certificate at once.
const BACKDATING: Duration = Duration::days(1);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pem: String,
    fingerprint: Digest,
    /// The digest of its subject.
    name: Digest,
    sealing_key: hmac::Key,
    /// Of the certificates that it issues.
    life: Period,
}

fn parameters(unit: &str, name: &str) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::OrganizationName, "Tidewall");
    parameters.distinguished_name.push(DnType::OrganizationalUnitName, unit);
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters
}

/// Its certificate and its key, in PEM.
pub(super) fn new_ca() -> anyhow::Result<(String, String)> {
    let pair = key_pair()?;
    let mut ca = parameters("ca", &format!("fleet CA {:016x}", files::random::random_bits()));
    // Every token and node pins it, so it has the dates that RFC 5280 gives for "no end".
    ca.not_before = rcgen::date_time_ymd(2000, 1, 1);
    ca.not_after = rcgen::date_time_ymd(9999, 12, 31) + Duration::seconds(86_399);
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok((ca.self_signed(&pair)?.pem(), pair.serialize_pem()))
}

impl Authority {
    pub fn exists_in(dir: &Path) -> bool {
        dir.join(CA_FILE).exists()
    }

    pub fn has_key_in(dir: &Path) -> bool {
        dir.join(KEY_FILE).exists()
    }

    pub fn open_or_create(dir: &Path) -> anyhow::Result<Self> {
        let (certificate, key) = (dir.join(CA_FILE), dir.join(KEY_FILE));
        if !Self::exists_in(dir) {
            let (new_certificate, new_key) = new_ca()?;
            disk::replace(&key, new_key.as_bytes(), Survives::PowerLoss)?;
            disk::replace(&certificate, new_certificate.as_bytes(), Survives::PowerLoss)?;
        }
        let load = || Self::of_pem(fs::read_to_string(&certificate)?, &fs::read_to_string(&key)?);
        load().with_context(|| {
            format!("cannot load the CA from {} and {KEY_FILE}", certificate.display())
        })
    }

    /// During a rotation, `pem` has the other CA after this one.
    pub fn of_pem(pem: String, key: &str) -> anyhow::Result<Self> {
        let key = KeyPair::from_pem(key)?;
        let secret = hmac::Key::new(hmac::HMAC_SHA256, key.serialized_der());
        let sealing_key = hmac::sign(&secret, b"tidewall deposits");
        let certificate = CertificateDer::from_pem_slice(pem.as_bytes())?;
        Ok(Self {
            issuer: Issuer::from_ca_cert_der(&certificate, key)?,
            fingerprint: Digest::of(&certificate),
            name: super::certificate::subject_of(&certificate)?,
            pem,
            sealing_key: hmac::Key::new(hmac::HMAC_SHA256, sealing_key.as_ref()),
            life: DEFAULT_CERTIFICATE_LIFE,
        })
    }

    #[must_use]
    pub fn with_life(self, life: Period) -> Self {
        Self { life, ..self }
    }

    pub fn life(&self) -> Period {
        self.life
    }

    /// Proof that this fleet's coordinator gave the text to that node.
    pub fn seal(&self, node: NodeId, text: &str) -> Digest {
        Digest::of(hmac::sign(&self.sealing_key, format!("{node} {text}").as_bytes()))
    }

    /// It compares digests, so that the time which that takes tells nothing of the right seal.
    pub fn has_sealed(&self, node: NodeId, text: &str, seal: Digest) -> bool {
        Digest::of(self.seal(node, text).as_bytes()) == Digest::of(seal.as_bytes())
    }

    /// The CAs that the holders of its certificates are to trust. Its own is first.
    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// For a certificate that TLS has verified.
    pub fn has_issued(&self, certified: &Certified) -> bool {
        certified.issuer == self.name
    }

    /// What a join token pins.
    pub fn fingerprint(&self) -> Digest {
        self.fingerprint
    }

    /// A new key with its certificate. `addresses` are for clients such as curl, which verify by them.
    pub fn issue(
        &self,
        identity: &Identity,
        addresses: impl IntoIterator<Item = IpAddr>,
    ) -> anyhow::Result<Credential> {
        let key = key_pair()?;
        let certificate = self.certify(identity, addresses, &key, self.life)?;
        Ok(Credential { ca: self.pem.clone(), certificate, key: key.serialize_pem() })
    }

    pub fn sign(
        &self,
        identity: &Identity,
        address: Option<IpAddr>,
        request: &SigningRequest,
    ) -> anyhow::Result<String> {
        self.certify(identity, address, &request.0, self.life)
    }

    pub fn sign_for(
        &self,
        life: Period,
        identity: &Identity,
        request: &SigningRequest,
    ) -> anyhow::Result<String> {
        self.certify(identity, None, &request.0, life)
    }

    fn certify(
        &self,
        identity: &Identity,
        addresses: impl IntoIterator<Item = IpAddr>,
        key: &impl PublicKeyData,
        life: Period,
    ) -> anyhow::Result<String> {
        let (role, id) = identity.role_and_id();
        let mut leaf = parameters(role, &id);
        let now = SystemTime::now();
        leaf.serial_number = Some(crate::pki::certificate::serial_number(now).into());
        leaf.not_before = OffsetDateTime::from(now) - BACKDATING;
        leaf.not_after = (now + life.min(LONGEST_CERTIFICATE_LIFE).duration()).into();
        leaf.use_authority_key_identifier_extension = true;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        if let Some(name) = identity.server_name() {
            leaf.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
            leaf.subject_alt_names.push(SanType::DnsName(name.try_into()?));
            leaf.subject_alt_names.extend(addresses.into_iter().map(SanType::IpAddress));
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
