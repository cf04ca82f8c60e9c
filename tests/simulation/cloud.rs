//! A made-up provider, which keeps `desired` instances attached as an Auto Scaling group does.

use std::collections::BTreeMap;

use shared::base::units::Timestamp;
use shared::wire::provider::{Call, HealthChecks, Instance, InstanceId, InstanceState, Inventory};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Fault {
    #[default]
    None,
    /// It lists its instances, and refuses every call.
    Refuses,
    RefusesToTerminate,
    /// No answer comes in time, and nothing is done.
    Hangs,
    /// No answer to a call comes in time, though it takes effect.
    LosesAnswers,
    /// New instances never start an agent.
    BadImage,
    BadImageAndNoAttaching,
    /// New instances join, under another name than they are listed by.
    Misnames,
}

#[derive(Default)]
pub struct Cloud {
    pub desired: u32,
    pub instances: BTreeMap<InstanceId, Instance>,
    pub fault: Fault,
    pub max: Option<u32>,
    /// Its minimum and its maximum, both.
    pub fixed_size: Option<u32>,
    pub launch_count: usize,
    pub balanced: bool,
    pub health_checks: Option<HealthChecks>,
    /// The most instances that it has had at once.
    pub peak: usize,
}

impl Cloud {
    pub fn attached(&self) -> usize {
        self.instances.values().filter(|it| it.state == InstanceState::Attached).count()
    }

    pub fn inventory(&self) -> Inventory {
        Inventory {
            desired: self.desired,
            min: self.fixed_size,
            balanced: self.balanced,
            health_checks: self.health_checks,
            max: self.fixed_size.or(self.max),
            instances: self.instances.values().cloned().collect(),
        }
    }

    /// One instance, if any is missing.
    pub fn launch(&mut self, now: Timestamp) -> Option<InstanceId> {
        if self.attached() >= self.desired as usize {
            return None;
        }
        self.launch_count += 1;
        let name = format!("vm-{}", self.launch_count);
        let id: InstanceId = name.parse().unwrap();
        self.instances.insert(
            id.clone(),
            Instance {
                id: id.clone(),
                name: name.parse().ok().filter(|_| self.fault != Fault::Misnames),
                address: None,
                state: InstanceState::Attached,
                launched_at: Some(now),
                outdated: false,
                warm: false,
            },
        );
        self.peak = self.peak.max(self.instances.len());
        Some(id)
    }

    pub fn take(&mut self, call: &Call) -> Result<(), String> {
        use InstanceState::{Attached, Detached, Terminating};

        match (self.fault, call) {
            (Fault::Refuses, _)
            | (Fault::BadImageAndNoAttaching, Call::Attach { .. })
            | (Fault::RefusesToTerminate, Call::Terminate { .. }) => {
                return Err("access denied".into());
            }
            (Fault::Hangs, _) => return Err("timed out".into()),
            (_, Call::Attach { .. }) if self.max == Some(self.desired) => {
                return Err("at its maximum".into());
            }
            (
                _,
                Call::Resize { .. } | Call::Attach { .. } | Call::Terminate { shrink: true, .. },
            ) if self.fixed_size.is_some() => return Err("out of bounds".into()),
            _ => {}
        }
        let mut turn = |id: &InstanceId, from: InstanceState, to| {
            self.instances
                .get_mut(id)
                .filter(|it| it.state == from)
                .map(|it| it.state = to)
                .is_some()
        };
        match call {
            Call::Resize { desired } => {
                assert!(
                    *desired as usize >= self.attached().min(self.desired as usize),
                    "the provider would have to pick a victim"
                );
                self.desired = *desired;
            }
            Call::Detach { instance } => drop(turn(instance, Attached, Detached)),
            Call::Attach { instance } => {
                self.desired += u32::from(turn(instance, Detached, Attached))
            }
            Call::PreDrain { .. } => {}
            Call::SuspendHealthChecks => self.health_checks = Some(HealthChecks::Suspended),
            Call::ResumeHealthChecks => self.health_checks = Some(HealthChecks::Active),
            Call::Terminate { instance, shrink } => {
                turn(instance, Detached, Terminating);
                self.desired -= u32::from(turn(instance, Attached, Terminating) && *shrink);
            }
        }
        if self.fault == Fault::LosesAnswers { Err("timed out".into()) } else { Ok(()) }
    }
}
