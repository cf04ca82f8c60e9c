//! The signals by which a program can be asked to stop.

use super::text::{checked_text, joined, quoted};
use crate::invalid;

/// SIGKILL is not among them: `stop_grace = 0` asks for that.
const NAMES: [&str; 8] = ["TERM", "INT", "QUIT", "HUP", "USR1", "USR2", "WINCH", "PWR"];

checked_text!(
    /// A signal's name, such as `SIGQUIT`.
    StopSignal,
    |text| {
        let upper = text.trim().to_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        if NAMES.contains(&name) {
            Ok(format!("SIG{name}"))
        } else {
            Err(invalid!("{} is not one of SIG{}", quoted(text), joined(NAMES, ", SIG")))
        }
    }
);
