//! What a fleet's nodes need of the images that are shipped to them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use shared::api::status::NodeStatus;
use shared::base::ids::NodeName;
use shared::spec::placement::{Labels, Placement};
use shared::wire::node::{Feature, NodeRole};

struct Worker {
    name: NodeName,
    labels: Labels,
    architecture: String,
}

pub struct Destination {
    workers: Vec<Worker>,
    /// The first release's daemons take only whole archives.
    pub takes_layers: bool,
}

impl Destination {
    /// For a fleet that is about to start here.
    pub fn this_machine() -> Self {
        Self { workers: Vec::new(), takes_layers: true }
    }

    pub fn of(nodes: &[NodeStatus]) -> Self {
        let workers = nodes.iter().filter(|node| node.roles.contains(&NodeRole::Worker));
        let label = |text: &String| {
            let (key, value) = text.split_once('=')?;
            Some((key.parse().ok()?, value.parse().ok()?))
        };
        let known = workers.clone().filter_map(|node| {
            Some(Worker {
                name: node.name.clone(),
                labels: node.labels.iter().filter_map(label).collect(),
                architecture: node.architecture.clone()?,
            })
        });
        Self {
            workers: known.collect(),
            takes_layers: workers.clone().all(|it| it.features.contains(&Feature::ImageLayers)),
        }
    }

    /// That of most of the permitted workers, so that it is the same whoever builds. With none, it
    /// is left to Docker.
    pub fn platform_for(&self, placement: &Placement) -> Option<String> {
        let mut counts = BTreeMap::<_, usize>::new();
        for worker in self.workers.iter().filter(|it| placement.permits(&it.name, &it.labels)) {
            *counts.entry(&worker.architecture).or_default() += 1;
        }
        let (architecture, _) = counts.into_iter().min_by_key(|(_, count)| Reverse(*count))?;
        Some(format!("linux/{architecture}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mixed_fleet_gets_the_platform_of_most_permitted_workers() {
        let worker = |(name, architecture): (&str, &str)| Worker {
            name: name.parse().unwrap(),
            labels: Labels::new(),
            architecture: architecture.into(),
        };
        let workers = [("a", "arm64"), ("b", "arm64"), ("c", "amd64")].map(worker).into();
        let fleet = Destination { workers, takes_layers: true };
        let platform = |nodes: &[&str]| {
            let nodes = nodes.iter().map(|name| name.parse().unwrap()).collect();
            fleet.platform_for(&Placement { nodes, ..Placement::default() })
        };
        assert_eq!(platform(&[]).unwrap(), "linux/arm64");
        assert_eq!(platform(&["b", "c"]).unwrap(), "linux/amd64");
        assert_eq!(platform(&["gone"]), None);
    }
}
