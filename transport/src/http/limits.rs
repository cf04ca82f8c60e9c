//! How much, and how often, a caller may send.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroU32;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use actix_web::HttpMessage;
use actix_web::dev::{Payload, ServiceRequest};
use actix_web::error::PayloadError;
use actix_web::http::header::{AUTHORIZATION, CONTENT_LENGTH};
use futures_util::{StreamExt, stream};
use shared::base::digest::Digest;
use shared::base::units::Size;
use shared::wire::{Problem, ProblemCode};

use crate::pki::identity::Identity;

/// Requests in a second, for each credential.
pub const DEFAULT_RATE: NonZeroU32 = NonZeroU32::new(200).unwrap();
/// A caller that has been idle may send this long's worth of requests at once.
const BURST: Duration = Duration::from_secs(10);
/// An address without a credential gets this much less.
pub const STRANGERS_DIVISOR: NonZeroU32 = NonZeroU32::new(10).unwrap();
const MAX_CALLERS: usize = 10_000;

const SLOWEST_BYTES_PER_SECOND: u64 = 16 << 10;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum RateKey {
    Certificate(String),
    Token(Digest),
    /// It has shown some other credential, such as a cookie.
    Address(IpAddr),
    /// Apart from the rest, so that a stranger cannot use up what others at its address may do.
    Stranger(IpAddr),
    /// All strangers beyond those that can be remembered.
    Crowd,
}

impl RateKey {
    /// `None` for the coordinator, whose orders are paced by their answers.
    pub(crate) fn of(request: &ServiceRequest, is_proven: bool) -> Option<Self> {
        let address = match request.peer_addr().map(|peer| peer.ip().to_canonical()) {
            // One host may have a whole /64.
            Some(IpAddr::V6(address)) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address.unwrap_or(Ipv6Addr::UNSPECIFIED.into()),
        };
        let token = request.headers().get(AUTHORIZATION).map(|header| header.as_bytes());
        let token =
            token.and_then(|header| header.trim_ascii().rsplit(|byte| *byte == b' ').next());
        Some(match (request.conn_data(), token) {
            (Some(Identity::Coordinator), _) => return None,
            // Or a revoked certificate could use up the account of its successor.
            _ if !is_proven => Self::Stranger(address),
            (Some(identity), _) => Self::Certificate(identity.to_string()),
            (None, Some(token)) => Self::Token(Digest::of(token)),
            (None, None) => Self::Address(address),
        })
    }

    fn is_stranger(&self) -> bool {
        matches!(self, Self::Stranger(_) | Self::Crowd)
    }
}

pub(crate) struct RateLimit {
    rate: NonZeroU32,
    accounts: Mutex<Accounts>,
}

struct Accounts {
    /// When each account will have paid for the requests that it has made.
    paid_at: HashMap<RateKey, Instant>,
    swept_at: Instant,
}

impl RateLimit {
    pub(crate) fn new(rate: NonZeroU32, now: Instant) -> Self {
        Self { rate, accounts: Mutex::new(Accounts { paid_at: HashMap::new(), swept_at: now }) }
    }

    /// A refusal comes with how long to wait.
    pub(crate) fn charge(
        &self,
        mut account: RateKey,
        now: Instant,
    ) -> Result<(), (Problem, Duration)> {
        let mut accounts = self.accounts.lock().unwrap_or_else(PoisonError::into_inner);
        if now >= accounts.swept_at + BURST {
            accounts.paid_at.retain(|_, paid_at| *paid_at > now);
            accounts.swept_at = now;
        }
        if account.is_stranger()
            && accounts.paid_at.len() >= MAX_CALLERS
            && !accounts.paid_at.contains_key(&account)
        {
            account = RateKey::Crowd;
        }
        let (divisor, whose) = if account.is_stranger() {
            (STRANGERS_DIVISOR.get(), "an address without a valid credential")
        } else {
            (1, "each credential")
        };
        let price = Duration::from_secs(divisor.into()) / self.rate.get();
        let paid_at = accounts.paid_at.entry(account).or_insert(now);
        let owed = paid_at.saturating_duration_since(now) + price;
        if owed <= BURST {
            *paid_at = now + owed;
            return Ok(());
        }
        let rate = f64::from(self.rate.get()) / f64::from(divisor);
        let detail = format_args!("too many requests: the limit is {rate} a second for {whose}");
        Err((Problem::new(ProblemCode::RateLimited, detail), owed - BURST))
    }
}

pub(crate) fn too_large(limit: Size) -> Problem {
    Problem::new(ProblemCode::TooLarge, format_args!("the request is over the limit of {limit}"))
}

pub async fn whole_body(
    body: actix_web::web::Payload,
    limit: Size,
) -> Result<actix_web::web::Bytes, Problem> {
    let body = body.to_bytes_limited(limit.0 as usize).await.map_err(|_| too_large(limit))?;
    body.map_err(|error| Problem::new(ProblemCode::BadRequest, error))
}

/// Refuses a body that says it is too large, unread, and cuts off one that trickles.
pub(crate) fn bound_body(
    request: &mut ServiceRequest,
    (limit, time): (Size, Duration),
) -> Result<(), Problem> {
    let declared = request.headers().get(CONTENT_LENGTH).and_then(|value| value.to_str().ok());
    if declared.and_then(|length| length.parse::<u64>().ok()).is_some_and(|length| length > limit.0)
    {
        return Err(too_large(limit));
    }
    let deadline = tokio::time::Instant::now() + time;
    let chunks =
        stream::try_unfold((request.take_payload(), deadline), async |(mut body, deadline)| {
            let Ok(chunk) = tokio::time::timeout_at(deadline, body.next()).await else {
                return Err(PayloadError::Io(std::io::Error::other("the body comes too slowly")));
            };
            Ok(chunk.transpose()?.map(|chunk| {
                let earned = Duration::from_micros(
                    chunk.len() as u64 * 1_000_000 / SLOWEST_BYTES_PER_SECOND,
                );
                (chunk, (body, deadline + earned))
            }))
        });
    request.set_payload(Payload::from(chunks.fuse().boxed_local()));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn taken(limit: &RateLimit, account: &RateKey, now: Instant) -> usize {
        (0..100_000).take_while(|_| limit.charge(account.clone(), now).is_ok()).count()
    }

    #[test]
    fn each_account_has_a_burst_and_then_its_rate() {
        let (now, address) = (Instant::now(), IpAddr::from([10, 0, 0, 1]));
        let limit = RateLimit::new(DEFAULT_RATE, now);
        let accounts = [RateKey::Stranger(address), RateKey::Address(address)];
        assert_eq!(accounts.each_ref().map(|account| taken(&limit, account, now)), [200, 2000]);
        let (_, wait) = limit.charge(accounts[0].clone(), now).unwrap_err();
        assert_eq!(wait, Duration::from_millis(50));
        for (seconds, expected) in [(1, [20, 200]), (3600, [200, 2000])] {
            let later = now + Duration::from_secs(seconds);
            assert_eq!(accounts.each_ref().map(|account| taken(&limit, account, later)), expected);
        }
    }

    #[test]
    fn many_strangers_neither_fill_memory_nor_shut_out_a_credential() {
        let now = Instant::now();
        let limit = RateLimit::new(DEFAULT_RATE, now);
        let stranger = |number: u32| RateKey::Stranger(number.to_be_bytes().into());
        let served = (0..30_000).filter(|number| limit.charge(stranger(*number), now).is_ok());
        assert_eq!(served.count(), MAX_CALLERS + 200);
        assert_eq!(taken(&limit, &RateKey::Certificate("admin".into()), now), 2000);
        assert!(limit.charge(stranger(29_999), now + BURST).is_ok());
        assert_eq!(limit.accounts.lock().unwrap().paid_at.len(), 1);
    }
}
