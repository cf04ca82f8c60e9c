//! What a process tells systemd, if systemd has started it. Otherwise these do nothing.

use std::time::Duration;

use sd_notify::NotifyState;

fn tell(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

pub fn ready() {
    tell(NotifyState::Ready);
}

/// How often to say [`alive`], if the unit has a watchdog.
pub fn watchdog_interval() -> Option<Duration> {
    sd_notify::watchdog_enabled().map(|limit| limit / 4)
}

pub fn alive() {
    tell(NotifyState::Watchdog);
}
