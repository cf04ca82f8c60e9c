//! What an operator names, or a refusal with the nearest name that exists.

use std::collections::BTreeMap;
use std::sync::Arc;

use shared::api::plan::Mode;
use shared::base::ids::{NodeId, NodeName, ServiceName};
use shared::base::text::nearest;
use shared::spec::release::Canary;
use shared::spec::secret::SecretName;
use shared::wire::{Problem, ProblemCode};

use super::Fleet;
use crate::records::{Lifecycle, Node, Secret, Service, Target};

impl Fleet {
    /// The service's rule, while its canaries have yet to be promoted.
    pub fn canary_rule(&self, service: &Service) -> Option<Canary> {
        let rule = service.spec.update.canary?;
        self.operation_on_service(service.name())?
            .gates
            .canaries
            .contains(service.name())
            .then_some(rule)
    }
}

pub fn bad_request(detail: impl std::fmt::Display) -> Problem {
    Problem::new(ProblemCode::BadRequest, detail)
}

impl Fleet {
    pub fn existing_edge(&self, name: &NodeName) -> Result<&Arc<Node>, Problem> {
        let edge = self.edges().find(|edge| edge.name == *name);
        edge.ok_or_else(|| {
            Self::not_found("proxy", name.as_str(), self.edges().map(|edge| edge.name.as_str()))
        })
    }

    pub fn existing_service(&self, name: &ServiceName) -> Result<&Arc<Service>, Problem> {
        let names = || self.services().map(|service| service.name().as_str());
        self.service(name).ok_or_else(|| Self::not_found("service", name.as_str(), names()))
    }

    pub fn existing_secret(&self, name: &SecretName) -> Result<&Arc<Secret>, Problem> {
        self.secret(name).ok_or_else(|| {
            Self::not_found("secret", name.as_str(), self.secrets().map(|it| it.name.as_str()))
        })
    }

    /// By its name or its id.
    pub fn existing_node(&self, name: &NodeName) -> Result<&Arc<Node>, Problem> {
        let name = name.as_str();
        let node = self.node_named(name).or_else(|| self.node(name.parse().ok()?));
        node.ok_or_else(|| {
            Self::not_found("node", name, self.nodes().map(|node| node.name.as_str()))
        })
    }

    /// Once each, in order of name.
    pub fn existing_nodes(&self, names: &[NodeName]) -> Result<Vec<&Arc<Node>>, Problem> {
        if names.is_empty() {
            return Err(bad_request("name at least one node"));
        }
        let named = |name| self.existing_node(name).map(|node| (&node.name, node));
        let nodes = names.iter().map(named).collect::<Result<BTreeMap<_, _>, _>>()?;
        match nodes.values().find(|node| node.lifecycle == Lifecycle::Expected) {
            Some(node) => Err(bad_request(format_args!(
                "{} stands for a host that has not joined yet",
                node.name
            ))),
            None => Ok(nodes.into_values().collect()),
        }
    }

    /// Whether a drain of it is under way, which may not have stopped anything yet.
    pub fn is_being_drained(&self, node: NodeId) -> bool {
        let operation = self.operation_on(&Target::Node(self.node_name(node)));
        operation.is_some_and(|op| op.mode == Mode::Drain && op.failure.is_none())
    }

    pub fn not_found<'a>(kind: &str, name: &str, known: impl Iterator<Item = &'a str>) -> Problem {
        let hint =
            nearest(name, known).map(|near| format!("; the nearest is {near}")).unwrap_or_default();
        Problem::new(ProblemCode::NotFound, format_args!("there is no {kind} {name}{hint}"))
    }
}
