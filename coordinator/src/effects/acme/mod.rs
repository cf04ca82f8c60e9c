//! Makes one call to an ACME CA. The planner decides which, and what follows from its outcome.

mod http;

use std::time::Duration;

use http::{Https, LastAnswer};
use instant_acme::{
    Account, AuthorizationStatus, ChallengeStatus, ChallengeType, Error, Identifier, NewAccount,
    NewOrder, Order, OrderStatus, Problem,
};
use planner::controllers::acme::{AcmeRequest, AcmeStep, Answer, Fault, FaultKind};
use rcgen::{CertificateParams, DistinguishedName, KeyPair};
use shared::base::text::{joined, printable};
use shared::spec::acme::{AcmeSpec, CHALLENGE_PATH};
use shared::spec::edge::{Certificate, MAX_CERTIFICATE_SIZE, SecretPem};
use shared::spec::route::Host;
use state::records::{AcmeAccount, AcmeOrder, Challenge};

const CALL_TIMEOUT: Duration = Duration::from_secs(90);
const MAX_REASON_CHARS: usize = 600;
const MAX_URL_BYTES: usize = 2048;

enum Stop {
    Library(Error),
    /// The order cannot succeed.
    Hopeless(String),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Library(error)
    }
}

impl From<rcgen::Error> for Stop {
    fn from(error: rcgen::Error) -> Self {
        Self::Hopeless(format!("a key cannot be used: {error}"))
    }
}

pub async fn run(AcmeRequest { spec, host, call }: &AcmeRequest) -> Result<Answer, Fault> {
    let unavailable = |why: String| fault(FaultKind::Unavailable, &why);
    let https =
        Https::to(spec).map_err(|error| unavailable(format!("cannot set up HTTPS: {error:#}")))?;
    let work = async {
        match call {
            AcmeStep::Register(known) => register(&https, spec, known.as_ref()).await,
            AcmeStep::Open(account) => open(&sign_in(&https, account).await?, host).await,
            AcmeStep::Advance(account, order) => {
                advance_order(&sign_in(&https, account).await?, host, order).await
            }
        }
    };
    let ca = spec.directory.authority();
    match tokio::time::timeout(CALL_TIMEOUT, work).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(Stop::Hopeless(why))) => Err(fault(FaultKind::Refused, &why)),
        Ok(Err(Stop::Library(error))) => Err(judge(&error, https.last_answer(), ca)),
        Err(_) => Err(unavailable(format!("{ca} did not answer in time"))),
    }
}

fn fault(kind: FaultKind, reason: &str) -> Fault {
    let reason: String = reason.replace('\n', " ").chars().take(MAX_REASON_CHARS).collect();
    Fault { kind, reason: printable(reason.trim_end_matches(['.', ' '])) }
}

fn code_of(problem: &Problem) -> &str {
    problem.r#type.as_deref().and_then(|urn| urn.rsplit(':').next()).unwrap_or("error")
}

fn describe(problem: &Problem) -> String {
    let details = problem.subproblems.iter().filter_map(|part| part.detail.as_ref());
    format!("{} ({})", joined(problem.detail.iter().chain(details), "; "), code_of(problem))
}

fn judge(error: &Error, last: LastAnswer, ca: &str) -> Fault {
    let problem = if let Error::Api(problem) = error { Some(problem) } else { None };
    let reason = match error {
        Error::Api(problem) => format!("{ca} says: {}", describe(problem)),
        Error::Json(_) => format!("{ca} answered with status {}, and not in ACME", last.status),
        error => format!("cannot talk to {ca}: {error}"),
    };
    let kind = match (problem.map(code_of), last.status) {
        (Some("rateLimited"), _) | (_, 429) => FaultKind::RateLimited(last.retry_after),
        (_, 503) if last.retry_after.is_some() => FaultKind::RateLimited(last.retry_after),
        (Some("accountDoesNotExist"), _) => FaultKind::AccountGone,
        (Some("badNonce"), _) | (_, 500..) | (None, _) => FaultKind::Unavailable,
        (Some(_), _) => FaultKind::Refused,
    };
    fault(kind, &reason)
}

fn storable(url: &str) -> Result<String, Stop> {
    let too_long = || Stop::Hopeless(format!("the CA gave a URL of over {MAX_URL_BYTES} bytes"));
    (url.len() <= MAX_URL_BYTES).then(|| url.to_owned()).ok_or_else(too_long)
}

async fn sign_in(https: &Https, account: &AcmeAccount) -> Result<Account, Stop> {
    let key = KeyPair::from_pem(&account.key.0)?.serialize_der();
    let builder = Account::builder_with_http(Box::new(https.clone()));
    Ok(builder.from_parts(account.url.clone(), key.into(), account.directory.to_string()).await?)
}

async fn register(
    https: &Https,
    spec: &AcmeSpec,
    known: Option<&AcmeAccount>,
) -> Result<Answer, Stop> {
    let contact = spec.email.as_ref().map(|email| format!("mailto:{email}"));
    let contact = contact.as_deref();
    let (directory, email) = (spec.directory.clone(), spec.email.clone());
    if let Some(known) = known {
        sign_in(https, known).await?.update_contacts(contact.as_slice()).await?;
        return Ok(Answer::Registered(AcmeAccount { email, ..known.clone() }));
    }
    let request = NewAccount {
        contact: contact.as_slice(),
        terms_of_service_agreed: true,
        only_return_existing: false,
    };
    let builder = Account::builder_with_http(Box::new(https.clone()));
    let (account, credentials) = builder.create(&request, directory.to_string(), None).await?;
    let key = SecretPem(KeyPair::try_from(credentials.private_key())?.serialize_pem().into());
    Ok(Answer::Registered(AcmeAccount { directory, email, url: storable(account.id())?, key }))
}

async fn open(account: &Account, host: &Host) -> Result<Answer, Stop> {
    let names = [Identifier::Dns(host.to_string())];
    let mut order = account.new_order(&NewOrder::new(&names)).await?;
    let (url, mut challenge) = (storable(order.url())?, None);
    let mut authorizations = order.authorizations();
    let authorization = authorizations.next().await.transpose()?;
    if let Some(mut pending) = authorization.filter(|it| it.status == AuthorizationStatus::Pending)
    {
        let offered = pending.challenge(ChallengeType::Http01);
        let offered =
            offered.ok_or_else(|| Stop::Hopeless("the CA offers no HTTP-01 challenge".into()))?;
        let safe = challenge_of(&offered.token, offered.key_authorization().as_str());
        challenge = Some(safe.ok_or_else(|| Stop::Hopeless("the CA's token is malformed".into()))?);
    }
    let key = SecretPem(KeyPair::generate()?.serialize_pem().into());
    Ok(Answer::Opened(AcmeOrder { url, key, challenge }))
}

/// The token goes into HAProxy's map, so it must be the base64url that RFC 8555 requires.
fn challenge_of(token: &str, answer: &str) -> Option<Challenge> {
    let is_plain = token.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
    let path = format!("{CHALLENGE_PATH}{token}").parse().ok();
    Some(Challenge {
        path: path.filter(|_| is_plain && !token.is_empty())?,
        answer: answer.parse().ok()?,
    })
}

/// Every step may be repeated, since each is chosen by the state that the CA reports.
async fn advance_order(account: &Account, host: &Host, stored: &AcmeOrder) -> Result<Answer, Stop> {
    let mut order = account.order(stored.url.clone()).await?;
    match order.state().status {
        OrderStatus::Pending => {
            let mut authorizations = order.authorizations();
            if let Some(mut authorization) = authorizations.next().await.transpose()?
                && authorization.status == AuthorizationStatus::Pending
                && let Some(mut challenge) = authorization.challenge(ChallengeType::Http01)
                && challenge.status == ChallengeStatus::Pending
            {
                challenge.set_ready().await?;
            }
            return Ok(Answer::Undecided);
        }
        OrderStatus::Invalid => return Err(Stop::Hopeless(why_invalid(&mut order).await)),
        OrderStatus::Ready => {
            let mut request = CertificateParams::new([host.to_string()])?;
            request.distinguished_name = DistinguishedName::new();
            let request = request.serialize_request(&KeyPair::from_pem(&stored.key.0)?)?;
            order.finalize_csr(request.der()).await?;
        }
        OrderStatus::Processing | OrderStatus::Valid => {}
    }
    let Some(chain) = order.certificate().await? else { return Ok(Answer::Undecided) };
    let unusable = |why| Stop::Hopeless(format!("the CA's certificate cannot be used: {why}"));
    let read = transport::pki::site_certificate::read(chain.as_bytes(), stored.key.0.as_bytes());
    let (certificate, pem) = read.map_err(|error| unusable(format!("{error:#}")))?;
    if !certificate.covers(host) || certificate.pem.size > MAX_CERTIFICATE_SIZE {
        return Err(unusable(format!("it is not for {host}, or is over {MAX_CERTIFICATE_SIZE}")));
    }
    Ok(Answer::Issued(Certificate { names: [host.clone()].into(), ..certificate }, pem))
}

/// The challenge's own error says most: which address the CA tried, and what it got.
async fn why_invalid(order: &mut Order) -> String {
    let general = order.state().error.clone();
    let authorization = order
        .authorizations()
        .next()
        .await
        .and_then(Result::ok)
        .and_then(|it| it.challenges.iter().find_map(|challenge| challenge.error.clone()));
    authorization.or(general).map_or("the order has expired".into(), |problem| {
        format!("the CA's check failed: {}", describe(&problem))
    })
}

#[cfg(test)]
mod tests {
    use shared::base::units::Period;

    use super::*;

    #[test]
    fn a_token_that_is_not_base64url_never_reaches_haproxy() {
        assert!(challenge_of("a-B_9", "a-B_9.key").is_some());
        for token in ["", "a b", "a;b", "../x", "a\n", "%[src]"] {
            assert_eq!(challenge_of(token, "answer"), None, "{token:?}");
        }
    }

    #[test]
    fn errors_are_told_apart() {
        let pause = Some(Period::seconds(90));
        let kind = |code: &str, status| {
            let r#type = Some(format!("urn:ietf:params:acme:error:{code}"));
            let problem = Problem { r#type, detail: None, status: None, subproblems: Vec::new() };
            judge(&Error::Api(problem), LastAnswer { status, retry_after: pause }, "ca").kind
        };
        assert_eq!(kind("rateLimited", 429), FaultKind::RateLimited(pause));
        assert_eq!(kind("serverInternal", 503), FaultKind::RateLimited(pause));
        assert_eq!(kind("serverInternal", 500), FaultKind::Unavailable);
        assert_eq!(kind("badNonce", 400), FaultKind::Unavailable);
        assert_eq!(kind("accountDoesNotExist", 400), FaultKind::AccountGone);
        assert_eq!(kind("rejectedIdentifier", 400), FaultKind::Refused);
    }
}
