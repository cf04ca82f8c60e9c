//! Putting the fleet on hold.

use shared::api::recovery::HoldCause;
use shared::base::units::Now;

use super::Fleet;
use crate::records::{Hold, Mark, Record, Settings};

impl Fleet {
    pub fn hold(&self) -> Option<&Hold> {
        self.settings().hold.as_ref()
    }

    /// If there is one already, the store is trusted no further than before.
    pub fn begin_hold(&mut self, cause: HoldCause, known: Mark, now: Now) {
        let known = match self.hold() {
            Some(hold) if known.is_past(hold.known) => hold.known,
            _ => known,
        };
        self.log(now, None, format!("the coordinator holds, because {cause}"));
        let hold = Some(Hold { cause, known });
        self.put(Record::Settings(Settings { hold, ..self.settings().clone() }));
    }
}
