//! The pause that a client sees during a command.

use std::time::{Duration, Instant};

use kit::DevFleet;
use kit::http::Connection;

use crate::times::timed;

/// A command may copy a large volume before it pauses anything.
const LONGEST_COMMAND: Duration = Duration::from_secs(1800);

/// Of one client that sends a request every millisecond, while the command runs.
pub fn longest_request(fleet: &DevFleet, command: &[&str], host: &str, path: &str) -> Duration {
    let mut client = Connection::open(fleet.proxy(0)).unwrap();
    let (began, mut running, mut longest) = (Instant::now(), fleet.spawn(command), Duration::ZERO);
    while !running.has_ended() {
        assert!(began.elapsed() < LONGEST_COMMAND, "stuck: {:?}", running.so_far());
        let ask = || assert_eq!(client.request("POST", host, path, "").unwrap().status, 200);
        longest = longest.max(timed(ask));
        std::thread::sleep(Duration::from_millis(1));
    }
    running.wait().ok();
    longest
}
