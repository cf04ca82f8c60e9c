//! Waiting for a condition, up to a limit.

use std::time::{Duration, Instant};

/// Only a test that has failed ever waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `probe` gives a value. On a timeout it shows the last error.
#[track_caller]
pub fn eventually<T, E: std::fmt::Debug>(what: &str, mut probe: impl FnMut() -> Result<T, E>) -> T {
    let began = Instant::now();
    loop {
        match probe() {
            Ok(value) => return value,
            Err(last) => {
                assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}: {last:#?}")
            }
        }
        std::thread::sleep(
            (began.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(100)),
        );
    }
}

#[track_caller]
pub fn until(what: &str, mut is_met: impl FnMut() -> bool) {
    eventually(what, || is_met().then_some(()).ok_or("it does not"));
}
