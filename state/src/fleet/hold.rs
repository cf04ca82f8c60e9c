//! Putting the fleet on hold.

use shared::base::units::Now;

use super::Fleet;
use crate::records::{Mark, Record, Settings};

impl Fleet {
    pub fn hold(&self) -> Option<&crate::records::Hold> {
        self.settings().hold.as_ref()
    }

    /// If there is one already, the store is trusted no further than before.
    pub fn begin_hold(&mut self, cause: shared::api::recovery::HoldCause, known: Mark, now: Now) {
        let known = match self.hold() {
            Some(hold) if known.is_past(hold.known) => hold.known,
            _ => known,
        };
        self.log(now, None, format!("the coordinator holds, because {cause}"));
        let hold = Some(crate::records::Hold { cause, known });
        self.put(Record::Settings(Settings { hold, ..self.settings().clone() }));
    }
}
