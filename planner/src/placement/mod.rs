//! Which node each slot is on.

mod assignment;
mod claims;
mod room;

pub use assignment::{Assignment, AssignmentError, global, kept, sticky, validate};
pub use claims::{Claim, Claims};
pub use room::{Load, Room, Shortage, is_eligible};
