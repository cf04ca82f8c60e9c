//! The fleet's CA, its certificates and tokens, and TLS under them.

pub mod ca;
pub mod certificate;
pub mod identity;
pub mod key_set;
pub mod live;
pub mod site_certificate;
pub mod tls;
pub mod token;
