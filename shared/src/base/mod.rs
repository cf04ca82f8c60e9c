//! Ids, units and checked text, which everything else is built from.

pub mod address;
pub mod backoff;
pub(crate) mod canonical;
pub mod digest;
pub mod ids;
pub mod proxy_text;
pub mod schedule;
pub mod signal;
pub mod text;
pub mod units;
pub mod url;
