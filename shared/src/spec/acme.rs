//! Automatic certificates: what an operator asks for, and what is shown of them.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::route::Host;
use super::traffic::CaBundle;
use crate::base::text::{checked_text, quoted};
use crate::base::units::Period;
use crate::invalid;

pub const MAX_AUTOMATIC_HOSTS: usize = 5000;
pub const CHALLENGE_PATH: &str = "/.well-known/acme-challenge/";
const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AcmeSpec {
    pub email: Option<Email>,
    pub directory: Directory,
    /// What the directory's own certificate is verified with, in place of the system's roots.
    pub ca: Option<CaBundle>,
    /// `None` is a third of each certificate's life.
    pub renew_before: Option<Period>,
}

checked_text!(
    /// An e-mail address.
    Email,
    |text| {
        let plain = |part: &str| {
            !part.is_empty() && part.bytes().all(|b| b.is_ascii_graphic() && !b"@,;:?<>\"\\".contains(&b))
        };
        match text.trim().split_once('@') {
            Some((user, domain)) if text.len() <= 254 && plain(user) && plain(domain) => Ok(text.trim().into()),
            _ => Err(invalid!("{} is not one e-mail address such as \"ops@example.com\"", quoted(text))),
        }
    }
);

checked_text!(
    /// The URL of a CA's ACME directory.
    Directory,
    |text| {
        let authority = text.trim().strip_prefix("https://").and_then(|rest| rest.split('/').next());
        let is_plain = text.len() <= 1024 && text.trim().bytes().all(|b| b.is_ascii_graphic());
        match authority {
            Some(authority) if is_plain && !authority.is_empty() && !authority.contains('@') => Ok(text.trim().into()),
            _ => Err(invalid!("{} is not an https:// URL of up to 1,024 characters, with no user name", quoted(text))),
        }
    }
);

impl Default for Directory {
    fn default() -> Self {
        Self(LETS_ENCRYPT.into())
    }
}

impl Directory {
    /// The CA's host and port, which is how messages name it.
    pub fn authority(&self) -> &str {
        self.0.split('/').nth(2).unwrap_or_default()
    }

    pub fn is_lets_encrypt(&self) -> bool {
        self.authority().ends_with(".letsencrypt.org")
    }
}

/// Why the HTTP-01 challenge cannot get a certificate for the host.
pub fn obstacle(host: &Host) -> Option<&'static str> {
    if host.as_str().starts_with('*') {
        Some("a wildcard")
    } else if host.as_str().parse::<IpAddr>().is_ok() {
        Some("an IP address")
    } else {
        host.as_str().contains('_').then_some("a name with an underscore")
    }
}
