//! TLS 1.3 under the fleet's CA, with both ends checked by identity and not by address.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Context;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, ring, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, RootCertStore,
    ServerConfig, SignatureScheme,
};
use shared::base::digest::Digest;
use shared::wire::credentials::CaTrust;

use super::identity::{Credential, Identity};
use super::live::LiveCredential;

/// The process's cryptography, which the first call installs for reqwest too.
#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds with only a C compiler"
)]
pub fn provider() -> Arc<CryptoProvider> {
    CryptoProvider::get_default().cloned().unwrap_or_else(|| {
        // Losing the race to another thread leaves the same provider installed.
        let _ = ring::default_provider().install_default();
        Arc::new(ring::default_provider())
    })
}

pub(crate) fn certificate(pem: &str) -> anyhow::Result<CertificateDer<'static>> {
    CertificateDer::from_pem_slice(pem.as_bytes()).context("not a certificate in PEM")
}

pub fn fingerprint(pem: &str) -> anyhow::Result<Digest> {
    certificate(pem).map(Digest::of)
}

/// The one or two CAs of a [`Credential`].
pub(crate) fn trusted(pem: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let other = CertificateDer::pem_slice_iter(pem.as_bytes()).nth(1).transpose();
    let other = other.context("not a certificate in PEM")?;
    Ok([certificate(pem)?].into_iter().chain(other).collect())
}

pub fn trust_of(pem: &str) -> anyhow::Result<CaTrust> {
    let cas = trusted(pem)?;
    Ok(CaTrust { issuer: Digest::of(&cas[0]), other: cas.get(1).map(Digest::of) })
}

/// The chain includes the CA, so that a client which knows only its fingerprint can verify.
pub(crate) fn chain_and_key(
    credential: &Credential,
) -> anyhow::Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
    let key = PrivateKeyDer::from_pem_slice(credential.key.as_bytes())
        .context("not a private key in PEM")?;
    Ok((vec![certificate(&credential.certificate)?, certificate(&credential.ca)?], key))
}

fn roots<'a>(
    cas: impl IntoIterator<Item = CertificateDer<'a>>,
) -> Result<Arc<RootCertStore>, rustls::Error> {
    let mut roots = RootCertStore::empty();
    cas.into_iter().try_for_each(|ca| roots.add(ca))?;
    Ok(Arc::new(roots))
}

pub(crate) fn client_verifier(
    cas: Vec<CertificateDer>,
) -> anyhow::Result<Arc<dyn ClientCertVerifier>> {
    Ok(WebPkiClientVerifier::builder_with_provider(roots(cas)?, provider()).build()?)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strangers {
    /// They fail the handshake.
    Refused,
    /// They may connect, and each route decides. For joining.
    Heard,
}

pub fn server_config(
    credential: &LiveCredential,
    strangers: Strangers,
) -> anyhow::Result<ServerConfig> {
    let clients = Clients { own: credential.clone(), strangers, hints: Mutex::new(&[]) };
    Ok(ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(Arc::new(clients))
        .with_cert_resolver(Arc::new(credential.clone())))
}

/// The standard verification, under the CAs that the server's credential has at the time.
#[derive(Debug)]
struct Clients {
    own: LiveCredential,
    strangers: Strangers,
    hints: Mutex<&'static [DistinguishedName]>,
}

impl ClientCertVerifier for Clients {
    fn client_auth_mandatory(&self) -> bool {
        self.strangers == Strangers::Refused
    }

    /// rustls only borrows them, so each change of the CAs leaks their names.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        let verifier = self.own.client_verifier();
        let current = verifier.root_hint_subjects();
        let mut hints = self.hints.lock().unwrap_or_else(PoisonError::into_inner);
        if !hints.iter().map(AsRef::as_ref).eq(current.iter().map(AsRef::<[u8]>::as_ref)) {
            *hints = current.to_vec().leak();
        }
        *hints
    }

    /// With no intermediates, so that the issuer which a certificate names is the CA that signed it.
    fn verify_client_cert(
        &self,
        leaf: &CertificateDer,
        _: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.own.client_verifier().verify_client_cert(leaf, &[], now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.own.client_verifier().verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.own.client_verifier().verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.own.client_verifier().supported_verify_schemes()
    }
}

/// Accepts only `server` under the CA with the fingerprint `ca`.
pub fn client_config(
    ca: Digest,
    server: &Identity,
    credential: Option<&Credential>,
) -> anyhow::Result<ClientConfig> {
    client_config_under(CaTrust::only(ca), server, credential)
}

pub(crate) fn client_config_under(
    cas: CaTrust,
    server: &Identity,
    credential: Option<&Credential>,
) -> anyhow::Result<ClientConfig> {
    let name = server.server_name().with_context(|| format!("{server} is not a server"))?;
    let verifier = Verifier { cas, name: name.try_into()?, provider: provider() };
    // Offered more, a rustls server picks P-384, which costs several times the rest of a handshake.
    let kx_groups = vec![ring::kx_group::X25519];
    let offer = CryptoProvider { kx_groups, ..CryptoProvider::clone(&provider()) };
    let builder = ClientConfig::builder_with_provider(offer.into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let Some(credential) = credential else { return Ok(builder.with_no_client_auth()) };
    let (chain, key) = chain_and_key(credential)?;
    Ok(builder.with_client_auth_cert(chain, key)?)
}

/// The standard verification, with the root found by its fingerprint and the name fixed in advance.
#[derive(Debug)]
struct Verifier {
    cas: CaTrust,
    name: ServerName<'static>,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        rest: &[CertificateDer],
        _dialled: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let ca = rest
            .iter()
            .find(|ca| self.cas.includes(Digest::of(ca)))
            .ok_or(CertificateError::UnknownIssuer)?;
        WebPkiServerVerifier::builder_with_provider(roots([ca.clone()])?, self.provider.clone())
            .build()
            .map_err(|error| rustls::Error::General(error.to_string()))?
            .verify_server_cert(leaf, &[], &self.name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
