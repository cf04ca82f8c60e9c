//! Why a replica fits nowhere.

use std::fmt;

use shared::base::ids::NodeName;
use shared::base::units::Resources;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Shortage {
    NoEligibleNode,
    /// The one node that it must go to.
    Closed(NodeName),
    /// With the constraints, and whether any worker at all meets them.
    NotPermitted {
        constraints: String,
        exists: bool,
    },
    /// One of the nodes that would do otherwise.
    Unable {
        node: NodeName,
        lack: String,
    },
    Ports,
    /// `free` is that of the named node, or else the most that any has of each resource.
    Resources {
        need: Resources,
        free: Resources,
        on: Option<String>,
    },
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (need, free, on) = match self {
            Self::NoEligibleNode => {
                return f.write_str(
                    "no worker is ready to take it: each is cordoned, silent or \
                     being left, or there is none",
                );
            }
            Self::NotPermitted { constraints, exists: false } => {
                return write!(f, "it needs a worker that {constraints}, and there is none");
            }
            Self::NotPermitted { constraints, exists: true } => {
                return write!(
                    f,
                    "it needs a worker that {constraints}, and each is cordoned, \
                     silent or being left"
                );
            }
            Self::Unable { node, lack } => return write!(f, "no worker can run it: {node} {lack}"),
            Self::Closed(node) => {
                return write!(f, "it is to go to {node}, which cannot take it now");
            }
            Self::Ports => return f.write_str("it needs a port, and all are given out"),
            Self::Resources { need, free, on } => (need, free, on),
        };
        let describe = |amount: &Resources| {
            let (cpu, memory) =
                (format!("{} cpu", amount.cpu), format!("{} of memory", amount.memory));
            match (need.cpu > free.cpu, need.memory > free.memory) {
                (true, false) => cpu,
                (false, true) => memory,
                _ => format!("{cpu} and {memory}"),
            }
        };
        write!(f, "it needs {}, and ", describe(need))?;
        match on {
            Some(node) => write!(f, "{node} has {} free", describe(free)),
            None if need.fits_in(*free) => f.write_str("no node that can take it has both free"),
            None => write!(f, "no node has more than {} free for it", describe(free)),
        }
    }
}
