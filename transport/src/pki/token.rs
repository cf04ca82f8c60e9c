//! Tokens: a secret that the coordinator knows, and the fingerprint of the fleet's CA.

use std::fmt;

use shared::base::digest::Digest;
use shared::base::text::Invalid;
use shared::invalid;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// For nodes.
    Join,
    /// For people and their programs.
    Access,
}

pub struct Token {
    purpose: Purpose,
    pub ca: Digest,
    pub secret: String,
}

impl Purpose {
    fn prefix(self) -> &'static str {
        match self {
            Self::Join => "tw1",
            Self::Access => "twa1",
        }
    }
}

impl Token {
    pub fn generate(purpose: Purpose, ca: Digest) -> Self {
        Self { purpose, ca, secret: hex::encode(files::random::random_bytes::<20>()) }
    }

    pub fn parse(purpose: Purpose, text: &str) -> Result<Self, Invalid> {
        let parts: Vec<_> = text.trim().splitn(3, '.').collect();
        match (&parts[..], parts.get(1).map(|ca| ca.parse()), purpose) {
            ([prefix, _, secret], Some(Ok(ca)), _) if *prefix == purpose.prefix() => {
                Ok(Self { purpose, ca, secret: (*secret).to_owned() })
            }
            (.., Purpose::Join) => {
                Err(invalid!("this is not a join token; `tidewall token create` prints one"))
            }
            (.., Purpose::Access) => Err(invalid!(
                "this is not an access token; `tidewall token create --role` prints one"
            )),
        }
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.purpose.prefix(), self.ca.hex(), self.secret)
    }
}
