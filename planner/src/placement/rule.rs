//! Which nodes a new replica may go to: what its file asks for, and what its program needs.

use std::collections::BTreeSet;

use shared::placement::Placement;
use shared::service::{RunSpec, ServiceSpec};
use shared::text::joined;
use shared::wire::node::HostReport;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Needs {
    docker: bool,
    haproxy: bool,
    /// Any one of them, if there are any.
    architectures: BTreeSet<String>,
}

impl Needs {
    pub fn of(run: &RunSpec, spec: Option<&ServiceSpec>) -> Self {
        let architectures = spec.map(|it| it.architectures.clone()).unwrap_or_default();
        Self { docker: run.container.is_some(), haproxy: !run.uses.is_empty(), architectures }
    }

    /// To follow the node's name.
    pub fn lack_in(&self, host: &HostReport) -> Option<String> {
        let docker = host.docker_problem.as_ref().filter(|_| self.docker);
        let haproxy = host.haproxy_problem.as_ref().filter(|_| self.haproxy);
        let other = host
            .architecture
            .as_ref()
            .filter(|own| !self.architectures.is_empty() && !self.architectures.contains(*own));
        (docker.map(|why| format!("has no Docker ({why})")))
            .or(haproxy.map(|why| format!("has no HAProxy for `uses` ({why})")))
            .or(other.map(|own| {
                format!("is {own}, and the image is for {}", joined(&self.architectures, " or "))
            }))
    }
}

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
