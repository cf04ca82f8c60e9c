//! What a check is given, and what it finds.

use agent::JoinedNode;
use serde::Serialize;

/// What is set up here.
pub struct HostSetup {
    pub agent: agent::Settings,
    pub member: Option<JoinedNode>,
    /// `None` unless `init` has been run.
    pub coordinator: Option<coordinator::Settings>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DoctorCheck {
    Daemons,
    Haproxy,
    Cgroups,
    Ports,
    Clock,
    Disk,
    Certificates,
    Reachability,
}

impl DoctorCheck {
    pub fn ok(self, message: impl ToString) -> Finding {
        Finding { check: self, level: Level::Ok, message: message.to_string(), fix: None }
    }

    pub fn warning(self, message: impl ToString, fix: impl ToString) -> Finding {
        Finding { level: Level::Warning, fix: Some(fix.to_string()), ..self.ok(message) }
    }

    pub fn problem(self, message: impl ToString, fix: impl ToString) -> Finding {
        Finding { level: Level::Problem, ..self.warning(message, fix) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    Warning,
    Problem,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: DoctorCheck,
    pub level: Level,
    pub message: String,
    /// Every finding that is not `ok` has one.
    pub fix: Option<String>,
}
