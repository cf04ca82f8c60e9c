//! What one step of the planner works with.

use shared::base::units::Now;
use shared::wire::Fence;
use state::fleet::Fleet;
use state::observed::Observed;

/// What one step of the planner works with.
pub struct Step<'a> {
    pub fleet: &'a mut Fleet,
    pub observed: &'a Observed,
    pub now: Now,
    /// The fence of the orders that will follow this step's commit.
    pub fence: Fence,
}
