//! What a certificate of the fleet says about its own life.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Context;
use shared::base::digest::Digest;
use shared::base::units::Timestamp;
use shared::wire::credentials::Revocations;
use shared::wire::{Problem, ProblemCode};

use super::identity::Identity;

/// Well within the time by which certificates are backdated.
const CLOCK_SETBACK: Duration = Duration::from_secs(12 * 3600);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Certified {
    pub identity: Identity,
    pub issued_at: SystemTime,
    pub expires_at: SystemTime,
    /// The digest of its CA's subject.
    pub(crate) issuer: Digest,
}

/// As the certificates of that CA have it for their `issuer`.
pub(crate) fn subject_of(ca: &[u8]) -> anyhow::Result<Digest> {
    let (_, ca) = x509_parser::parse_x509_certificate(ca).context("not a certificate")?;
    Ok(Digest::of(ca.subject().as_raw()))
}

/// It holds the time of issue to the millisecond, which a certificate's own dates cannot. So one
/// that is issued just after a revocation is told from one just before.
pub(crate) fn serial_number(now: SystemTime) -> Vec<u8> {
    let milliseconds = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
    [&[1][..], &milliseconds.to_be_bytes(), &files::random::random_bytes::<8>()].concat()
}

impl Certified {
    /// Only for a certificate that is our own, or that TLS has verified.
    pub(crate) fn of_der(der: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let milliseconds = u64::from_be_bytes(certificate.raw_serial().get(1..9)?.try_into().ok()?);
        let seconds = certificate.validity().not_after.timestamp().try_into().ok()?;
        Some(Self {
            identity: Identity::of_certificate(der)?,
            issued_at: UNIX_EPOCH.checked_add(Duration::from_millis(milliseconds))?,
            expires_at: UNIX_EPOCH.checked_add(Duration::from_secs(seconds))?,
            issuer: Digest::of(certificate.issuer().as_raw()),
        })
    }

    pub fn of_pem(pem: &str) -> anyhow::Result<Self> {
        Self::of_der(&crate::pki::tls::certificate(pem)?).context("not a certificate of a fleet")
    }

    pub fn life(&self) -> Duration {
        self.expires_at.duration_since(self.issued_at).unwrap_or_default()
    }

    pub fn has_expired(&self) -> bool {
        self.expires_at < SystemTime::now()
    }

    /// After a third of its life, which leaves two thirds for a host to be off. Also if the clock
    /// has been set back so far that it would soon not be valid yet.
    pub fn is_due(&self) -> bool {
        match SystemTime::now().duration_since(self.issued_at) {
            Ok(age) => age >= self.life() / 3,
            Err(early) => early.duration() > CLOCK_SETBACK,
        }
    }

    /// How often to ask [`Self::is_due`]. No long sleep would notice a suspended host or a new time.
    pub fn check_interval(&self) -> Duration {
        (self.life() / 30).clamp(Duration::from_millis(100), Duration::from_secs(60))
    }

    pub fn is_revoked(&self, revocations: &Revocations) -> bool {
        matches!(&self.identity, Identity::Admin(name) if revocations.covers(name, self.issued_at.into()))
    }

    pub(crate) fn check(&self, revocations: &Revocations) -> Result<(), Problem> {
        let fault = if self.is_revoked(revocations) {
            "has been revoked".into()
        } else if self.has_expired() {
            format!("expired at {}", Timestamp::from(self.expires_at))
        } else {
            return Ok(());
        };
        let detail = format_args!("the certificate of {} {fault}", self.identity);
        Err(Problem::new(ProblemCode::Unauthenticated, detail))
    }
}
