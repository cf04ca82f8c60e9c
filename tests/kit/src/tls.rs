//! A throw-away CA, for the certificates that proxies serve and trust in tests.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SignatureAlgorithm,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned};

use crate::http::{self, Connection};

pub type TlsConnection = Connection<StreamOwned<ClientConnection, TcpStream>>;

pub struct TestCa {
    issuer: CertifiedIssuer<'static, KeyPair>,
    client: Arc<ClientConfig>,
}

impl TestCa {
    pub fn new() -> Arc<Self> {
        Self::with(&rcgen::PKCS_ECDSA_P384_SHA384, None)
    }

    /// For tests of many thousand handshakes, each of which costs a fraction with P-256.
    pub fn quick() -> Arc<Self> {
        Self::with(&rcgen::PKCS_ECDSA_P256_SHA256, None)
    }

    /// Its clients trust another CA's root instead of its own.
    pub fn trusting(root: &str) -> Arc<Self> {
        Self::with(&rcgen::PKCS_ECDSA_P256_SHA256, Some(root))
    }

    fn with(algorithm: &'static SignatureAlgorithm, root: Option<&str>) -> Arc<Self> {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters
            .distinguished_name
            .push(DnType::CommonName, format!("test CA {}", files::random::random_bits()));
        let issuer =
            CertifiedIssuer::self_signed(parameters, KeyPair::generate_for(algorithm).unwrap())
                .unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(root.map_or_else(|| issuer.der().clone(), leaf)).unwrap();
        let mut client = ClientConfig::builder_with_provider(transport::pki::tls::provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        client.resumption = rustls::client::Resumption::disabled();
        Arc::new(Self { issuer, client: Arc::new(client) })
    }

    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    /// A certificate followed by its new key.
    pub fn issue(&self, names: &[&str]) -> String {
        let key = KeyPair::generate_for(self.issuer.key().algorithm()).unwrap();
        let parameters =
            CertificateParams::new(names.iter().map(|name| (*name).to_owned()).collect::<Vec<_>>());
        parameters.unwrap().signed_by(&key, &self.issuer).unwrap().pem() + &key.serialize_pem()
    }

    pub fn server(&self, name: &str) -> Arc<ServerConfig> {
        let pem = self.issue(&[name]);
        let key = PrivateKeyDer::from_pem_slice(pem.as_bytes()).unwrap();
        Arc::new(
            ServerConfig::builder_with_provider(transport::pki::tls::provider())
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_no_client_auth()
                .with_single_cert(vec![leaf(&pem)], key)
                .unwrap(),
        )
    }

    /// Verifies the server as `host`, and also returns its certificate.
    pub fn connect(
        &self,
        address: SocketAddr,
        host: &str,
    ) -> io::Result<(TlsConnection, CertificateDer<'static>)> {
        let mut tls =
            ClientConnection::new(self.client.clone(), host.to_owned().try_into().unwrap())
                .unwrap();
        let mut stream = http::connect(address)?;
        tls.complete_io(&mut stream)?;
        let certificate = tls.peer_certificates().ok_or(io::ErrorKind::UnexpectedEof)?[0].clone();
        Ok((Connection::over(StreamOwned::new(tls, stream)), certificate))
    }
}

pub fn leaf(pem: &str) -> CertificateDer<'static> {
    CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()
}
