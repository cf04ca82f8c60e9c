//! The names that a container has for itself and for others.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::base::text::{Invalid, checked_text, is_made_of, quoted};
use crate::{invalid, serde_as_text};

fn is_name(text: &str, most: usize) -> bool {
    text.len() <= most && text.split('.').all(|label| is_made_of(label, "_-", 63))
}

checked_text!(
    /// A container's own name.
    HostName,
    |text| {
        // The kernel takes no more.
        if is_name(text, 64) {
            Ok(text.to_owned())
        } else {
            Err(invalid!("{} is not a host name of up to 64 letters, digits and \"_-.\"", quoted(text)))
        }
    }
);

/// Docker's word for the host's address on its bridge.
const HOST_GATEWAY: &str = "host-gateway";

/// A line of a container's `/etc/hosts`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ExtraHost {
    name: String,
    /// `None` is the host.
    address: Option<IpAddr>,
}

impl FromStr for ExtraHost {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (name, address) =
            (text.split_once(['=', ':'])).filter(|(name, _)| is_name(name, 253)).ok_or_else(
                || invalid!("{} is not NAME=ADDRESS, such as \"db=10.0.0.5\"", quoted(text)),
            )?;
        let address = match address.trim() {
            HOST_GATEWAY => None,
            address => Some(address.trim_matches(['[', ']']).parse().map_err(|_| {
                invalid!("{} is not an IP address or \"{HOST_GATEWAY}\"", quoted(address))
            })?),
        };
        Ok(Self { name: name.into(), address })
    }
}

/// As Docker's API takes it.
impl fmt::Display for ExtraHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => write!(f, "{}:{address}", self.name),
            None => write!(f, "{}:{HOST_GATEWAY}", self.name),
        }
    }
}

serde_as_text!(ExtraHost, "NAME:ADDRESS, where the address may be `host-gateway`.");
