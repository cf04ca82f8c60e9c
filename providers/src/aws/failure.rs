//! Why a request failed, and whether and when to try again. The numbers and the classes of error
//! follow the "standard" retry mode of AWS's SDKs.

use std::time::Duration;

use reqwest::StatusCode;
use shared::base::backoff::Backoff;

const MAX_ATTEMPTS: u32 = 3;
const THROTTLED_PAUSE: Duration = Duration::from_secs(1);
const TRANSIENT_PAUSE: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AwsCause {
    Throttled,
    /// It had no effect, and the next one may fare better: no connection, or a stale signature.
    Transient,
    /// It may have had its effect: a timeout, a server's error, or an answer that makes no sense.
    InDoubt,
    /// It had no effect, and neither would the next one.
    Refused,
}

impl AwsCause {
    pub fn of_answer(status: StatusCode, code: &str) -> Self {
        match code {
            "Throttling"
            | "ThrottlingException"
            | "ThrottledException"
            | "RequestThrottled"
            | "RequestThrottledException"
            | "RequestLimitExceeded"
            | "TooManyRequestsException"
            | "EC2ThrottledException" => Self::Throttled,
            "PriorRequestNotComplete" | "ResourceContention" => Self::Transient,
            "RequestTimeout" | "RequestTimeoutException" => Self::InDoubt,
            _ if status == StatusCode::TOO_MANY_REQUESTS => Self::Throttled,
            _ if status == StatusCode::REQUEST_TIMEOUT || status.is_server_error() => Self::InDoubt,
            _ => Self::Refused,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{action} failed: {message}")]
pub struct AwsFailure {
    pub action: &'static str,
    pub cause: AwsCause,
    pub message: String,
}

#[derive(Default)]
pub struct Retries {
    failed: u32,
}

impl Retries {
    /// Waits until the next attempt is due, or gives the failure back if there is to be none.
    pub async fn wait_after(&mut self, failure: AwsFailure) -> Result<(), AwsFailure> {
        let jitter = files::random::random_bits() as f64 / u64::MAX as f64;
        let Some(longest) = self.longest_pause(failure.cause) else { return Err(failure) };
        tracing::debug!("{failure}; trying again");
        tokio::time::sleep(longest.mul_f64(jitter)).await;
        Ok(())
    }

    fn longest_pause(&mut self, cause: AwsCause) -> Option<Duration> {
        let first = match cause {
            AwsCause::Throttled => THROTTLED_PAUSE,
            AwsCause::Transient | AwsCause::InDoubt => TRANSIENT_PAUSE,
            AwsCause::Refused => return None,
        };
        let pause = Backoff::new(first, Duration::MAX).pause_after(self.failed);
        self.failed += 1;
        (self.failed < MAX_ATTEMPTS).then_some(pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_until_the_attempts_are_spent() {
        let mut retries = Retries::default();
        let pauses = [(); 3].map(|()| retries.longest_pause(AwsCause::Throttled));
        assert_eq!(pauses, [Some(THROTTLED_PAUSE), Some(THROTTLED_PAUSE * 2), None]);
    }
}
