//! Which node each slot is on.

mod assignment;
mod claims;
mod global;
mod pool;
mod room;
mod rule;
mod shortage;

pub use assignment::{Assignment, AssignmentError, global, kept, sticky, validate};
pub use claims::{Claim, Claims};
pub use global::{cover, cover_node};
pub use pool::Load;
pub use room::{Room, Space, is_eligible, share};
pub use rule::{Needs, Rule};
pub use shortage::Shortage;
