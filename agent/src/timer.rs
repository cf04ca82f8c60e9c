//! Short waits. The runtime's own timers end up to 2 ms late, and a deploy has several in a row.

use std::io;
use std::time::Duration;

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use tokio::net::unix::pipe::Receiver;

/// Beyond this, the lateness is not worth a descriptor.
const SHORT: Duration = Duration::from_millis(5);

pub async fn sleep(time: Duration) {
    if !time.is_zero() && (time > SHORT || sleep_exactly(time).await.is_err()) {
        tokio::time::sleep(time).await;
    }
}

async fn sleep_exactly(time: Duration) -> io::Result<()> {
    let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
    timer.set(Expiration::OneShot(time.into()), TimerSetTimeFlags::empty())?;
    // It turns readable when it expires, so it is polled as a pipe and never read.
    Receiver::from_owned_fd_unchecked(timer.into())?.readable().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_wait_ends_early() {
        let runtime = actix::System::new();
        for time in [Duration::ZERO, Duration::from_nanos(1), SHORT, 2 * SHORT] {
            let began = std::time::Instant::now();
            runtime.block_on(sleep(time));
            assert!(began.elapsed() >= time, "{time:?}");
        }
    }
}
