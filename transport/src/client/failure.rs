//! What an error of the HTTP client means.

use std::error::Error;
use std::io::ErrorKind;

use shared::wire::{Problem, ProblemCode};

use super::address_list::Addresses;

pub fn unanswered(error: &reqwest::Error, addresses: &Addresses) -> Problem {
    let (cause, address) = (root_cause(error), addresses.all().join(" or "));
    // rustls errors reach here only as text inside I/O errors.
    let fault = if cause.contains("fatal alert: CertificateExpired") {
        Some("finds that this credential's certificate has expired, or is not valid yet")
    } else if cause.contains("certificate expired") {
        Some("has a certificate that has expired; a node gets a new one with a fresh join token")
    } else if cause.contains("certificate not valid yet") {
        Some("has a certificate that is not valid yet; check both clocks")
    } else {
        None
    };
    if let Some(fault) = fault {
        return Problem::new(ProblemCode::Unauthenticated, format_args!("{address} {fault}"));
    } else if cause.contains("invalid peer certificate") || cause.contains("fatal alert") {
        let detail = format_args!(
            "{address} does not belong to this credential's fleet, or one of the two has missed a \
             `cert rotate-ca`: {cause}"
        );
        return Problem::new(ProblemCode::Unauthenticated, detail);
    }
    Problem::unanswered(&address, &cause)
}

pub fn was_dropped(error: &reqwest::Error) -> bool {
    let chain = std::iter::successors(Some(error as &dyn Error), |error| (*error).source());
    let innermost = |mut error: &std::io::Error| {
        // `source` skips an I/O error that another wraps.
        while let Some(inner) = error.get_ref().and_then(|inner| inner.downcast_ref()) {
            error = inner;
        }
        error.kind()
    };
    let mut kinds = chain.filter_map(|error| error.downcast_ref()).map(innermost);
    kinds.any(|kind| matches!(kind, ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset))
}

pub fn root_cause(error: &reqwest::Error) -> String {
    if error.is_timeout() {
        return "timed out".into();
    }
    let chain = std::iter::successors(Some(error as &dyn Error), |error| (*error).source());
    chain.last().map(ToString::to_string).unwrap_or_default()
}
