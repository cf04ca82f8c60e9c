//! Which nodes a new replica may go to: what its file asks for, and what its program needs.

use shared::spec::placement::Placement;
use shared::spec::service::ServiceSpec;
use state::observed::Needs;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Rule {
    pub placement: Placement,
    pub needs: Needs,
}

impl Rule {
    pub fn of(spec: &ServiceSpec) -> Self {
        Self { placement: spec.placement.clone(), needs: Needs::of(&spec.run, Some(spec)) }
    }
}
