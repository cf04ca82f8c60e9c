//! Join tokens: a secret that the coordinator knows, and the fingerprint of the fleet's CA.

use std::fmt;
use std::str::FromStr;

use shared::digest::Digest;
use shared::invalid;
use shared::text::Invalid;

const PREFIX: &str = "tw1";

pub struct JoinToken {
    pub ca: Digest,
    pub secret: String,
}

impl JoinToken {
    pub fn generate(ca: Digest) -> Self {
        Self { ca, secret: hex::encode(crate::random_bytes::<20>()) }
    }
}

impl fmt::Display for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}.{}.{}", self.ca.hex(), self.secret)
    }
}

impl FromStr for JoinToken {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parts: Vec<_> = text.trim().splitn(3, '.').collect();
        match (&parts[..], parts.get(1).map(|ca| ca.parse())) {
            ([PREFIX, _, secret], Some(Ok(ca))) => Ok(Self { ca, secret: (*secret).to_owned() }),
            _ => Err(invalid!("this is not a join token; `tidewall token create` prints one")),
        }
    }
}
