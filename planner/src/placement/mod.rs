//! Which node each slot is on. Nothing here writes.

mod assignment;
pub mod exemption;
mod global;
pub mod movement;
mod pool;
mod room;
mod rule;
mod shortage;
pub mod tasks;

pub use assignment::{AssignmentError, global, kept, sticky, validate};
pub use global::cover;
pub(crate) use global::lacks_global_slot;
pub use pool::Load;
pub use room::{Room, Space, is_eligible, share};
pub use rule::Rule;
pub use shortage::Shortage;
