//! Why a call to etcd has failed.

use reqwest::StatusCode;
use serde::Deserialize;
use shared::base::text::printable;

/// gRPC's codes for a request that is wrong, or not allowed, whichever member gets it.
const REFUSALS: [u32; 6] = [3, 5, 7, 9, 11, 16];

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The request may have taken effect, or may still.
    #[error("etcd does not serve ({0})")]
    Unanswered(String),
    /// etcd also says this of the write that fills it, which does take effect.
    #[error(
        "etcd is over its space quota. Make room with `etcdctl defrag --cluster`, and then run \
         `etcdctl alarm disarm`"
    )]
    Full,
    #[error("etcd refuses: {0}")]
    Refused(String),
}

const NO_GATEWAY: &str = "it has no JSON gateway: set `enable-grpc-gateway: true`, which a config \
                          file of etcd 3.4 leaves off, and use its client port";

#[derive(Deserialize)]
struct ErrorBody {
    code: u32,
    message: String,
}

impl Error {
    pub(super) fn of_answer(status: StatusCode, answer: &[u8]) -> Self {
        let Ok(ErrorBody { code, message }) = serde_json::from_slice(answer) else {
            if status == StatusCode::NOT_FOUND {
                return Self::Unanswered(NO_GATEWAY.into());
            }
            let start = String::from_utf8_lossy(&answer[..answer.len().min(200)]);
            return Self::Unanswered(format!("it answered {status}: {}", printable(start.trim())));
        };
        if message.contains("database space exceeded") {
            Self::Full
        } else if message.contains("not supported for learner") {
            // Another member will do.
            Self::Unanswered(message)
        } else if REFUSALS.contains(&code) {
            Self::Refused(message)
        } else {
            Self::Unanswered(explained(message))
        }
    }

    /// Without the details, which name addresses and differ from call to call.
    pub fn summary(&self) -> String {
        match self {
            Self::Unanswered(_) => "etcd does not serve".into(),
            Self::Full => self.to_string(),
            // etcd puts details in parentheses, and those are not for a caller without a certificate.
            Self::Refused(why) => {
                Self::Refused(why.split(" (").next().unwrap_or_default().into()).to_string()
            }
        }
    }
}

/// Adds what to look for to etcd's, or the system's, own words.
pub(super) fn explained(why: String) -> String {
    let causes = [
        ("no leader", "it has no quorum"),
        ("timed out", "it has no quorum, or is cut off"),
        ("Connection refused", "nothing listens there: check its client port, and that it runs"),
        ("alert: BadCertificate", "it wants a client certificate from its own CA"),
        (
            "tls: bad certificate",
            "with --client-cert-auth, etcd's own certificate needs `clientAuth` too",
        ),
    ];
    match causes.iter().find(|(sign, _)| why.contains(sign)) {
        Some((_, cause)) => format!("{why}: {cause}"),
        None => why,
    }
}
