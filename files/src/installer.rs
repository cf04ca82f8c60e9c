//! A daemon's side of its host's installer, which is packaging/installer: a file for each order, and
//! one with the answer.

use std::fs;
use std::path::{Path, PathBuf};

use shared::base::digest::Digest;
use shared::base::text::{decode_lossy, printable};
use shared::wire::package::{
    Installation, InstallerGoal, InstallerOrder, InstallerPhase, InstallerReport,
};
use shared::wire::{Problem, ProblemCode};

use crate::blobs::Blobs;
use crate::disk::{self, Survives};
use crate::package;

/// The installer looks for orders only in the daemons' folders here.
const HOME: &str = "/var/lib/tidewall";
const ORDER_FILE: &str = "upgrade-order";
const STATE_FILE: &str = "upgrade/state";
const PATH_UNIT: &str = "/etc/systemd/system/tidewall-upgrade.path";

#[derive(Debug, Clone)]
pub struct Installer {
    state_dir: PathBuf,
    blobs: Blobs,
}

/// Why no order from that folder would be taken, to follow the host's name.
fn obstacle(state_dir: &Path) -> Option<&'static str> {
    if !["agent", "coordinator"].iter().any(|it| state_dir == Path::new(HOME).join(it)) {
        Some("is not an installed host")
    } else if fs::read_link(PATH_UNIT).is_ok_and(|it| it == Path::new("/dev/null")) {
        Some("has masked tidewall-upgrade.path")
    } else {
        None
    }
}

/// Of this process. It blocks.
pub fn installation(state_dir: &Path) -> Installation {
    let packaged = || {
        obstacle(state_dir).map_or(Ok(()), |why| Err(why.to_owned()))?;
        let unknown = |why| format!("is not an installed host ({why:#})");
        let build = package::installed().map_err(unknown)?;
        // In a container, a unit's own /proc would show that of the machine beneath.
        let boot = std::env::var("TIDEWALL_BOOT_ID");
        let boot = boot.map_err(|_| "does not run Tidewall by the package's units".to_owned())?;
        Ok(Installation::Packaged { build, boot: Digest::of(boot) })
    };
    packaged().unwrap_or_else(|why| Installation::Unmanaged { why })
}

/// The operation that the installer has last heard of, as `FLEET-NUMBER`, and how that stands.
fn last_state(state_dir: &Path) -> Option<(String, InstallerReport)> {
    let bytes = fs::read(state_dir.parent()?.join(STATE_FILE)).ok()?;
    let text = decode_lossy(&bytes);
    let mut lines = text.lines().map(printable);
    let first = lines.next()?;
    let (attempt, phase) = first.split_once(' ')?;
    let phase = serde_json::from_value(phase.into()).ok()?;
    let note = lines.next().filter(|it| !it.is_empty());
    Some((attempt.into(), InstallerReport { phase, note, output: lines.collect() }))
}

/// Whether this host's package is new, and goes again unless its daemons work.
pub fn is_on_trial(state_dir: &Path) -> bool {
    last_state(state_dir).is_some_and(|(_, report)| {
        matches!(report.phase, InstallerPhase::Installing | InstallerPhase::OnTrial)
    })
}

/// Whether this host has a new package, and still the old one to return to.
pub fn has_way_back(state_dir: &Path) -> bool {
    use InstallerPhase::*;
    last_state(state_dir).is_some_and(|(_, report)| {
        matches!(report.phase, Installing | OnTrial | Kept | PuttingBack)
    })
}

impl Installer {
    pub fn new(state_dir: &Path, blobs: Blobs) -> Self {
        Self { state_dir: state_dir.into(), blobs }
    }

    /// Passes the order on if it is due. The answer is from before it.
    pub fn instruct(&self, order: &InstallerOrder) -> Result<InstallerReport, Problem> {
        match obstacle(&self.state_dir) {
            Some(why) => Err(Problem::new(ProblemCode::Conflict, format_args!("it {why}"))),
            None => self.pass_on(order),
        }
    }

    fn pass_on(&self, order: &InstallerOrder) -> Result<InstallerReport, Problem> {
        let InstallerOrder { fleet, operation, goal, package } = *order;
        let last = last_state(&self.state_dir).and_then(|(attempt, report)| {
            Some((attempt.strip_prefix(&format!("{fleet}-"))?.parse::<u64>().ok()?, report))
        });
        let report = match last {
            Some((last, report)) if last == operation.0 => report,
            Some((last, _)) if last > operation.0 => {
                let detail = format_args!("its installer has taken orders of operation {last}");
                return Err(Problem::new(ProblemCode::StaleFence, detail));
            }
            _ => InstallerPhase::Unaware.into(),
        };
        if goal.applies_in(report.phase) {
            if goal == InstallerGoal::Prepare && !self.blobs.touch(package) {
                return Ok(InstallerPhase::LacksPackage.into());
            }
            let line = format!("{fleet}-{operation} {goal} {}\n", package.hex());
            let write = || {
                disk::replace(&self.state_dir.join(ORDER_FILE), line.as_bytes(), Survives::Crash)
            };
            // A full disk must not keep a package from being put back.
            write()
                .or_else(
                    |error| {
                        if crate::ballast::shed(&self.state_dir) { write() } else { Err(error) }
                    },
                )
                .map_err(|error| Problem::new(ProblemCode::Storage, error))?;
        }
        Ok(report)
    }
}

#[cfg(test)]
mod tests {
    use shared::base::ids::{FleetId, OperationId};

    use super::*;

    #[test]
    fn an_order_is_passed_on_only_when_it_is_due() {
        let home = tempfile::tempdir().unwrap();
        let dir = home.path().join("agent");
        let installer = Installer::new(&dir, Blobs::open(dir.join("blobs")).unwrap());
        fs::create_dir(home.path().join("upgrade")).unwrap();
        let (fleet, package) = (FleetId::from_bits(7), Digest::of("package"));
        let order = |goal| InstallerOrder { fleet, operation: OperationId(5), goal, package };
        let try_in = |state: &str, goal| {
            fs::write(home.path().join(STATE_FILE), state).unwrap();
            let answer = installer.pass_on(&order(goal)).map(|it| it.phase).map_err(|it| it.code);
            (answer, fs::remove_file(dir.join(ORDER_FILE)).is_ok())
        };
        use InstallerGoal::{Install, Keep, Prepare};
        use InstallerPhase::*;

        assert_eq!(try_in("", Prepare), (Ok(LacksPackage), false));
        fs::write(installer.blobs.path(package), "package").unwrap();
        assert_eq!(try_in(&format!("{fleet}-4 kept\n\n"), Prepare), (Ok(Unaware), true));
        assert_eq!(try_in("abc-9 finished\n\n", Prepare), (Ok(Unaware), true));
        assert_eq!(try_in(&format!("{fleet}-5 prepared\n\n"), Install), (Ok(Prepared), true));
        assert_eq!(try_in(&format!("{fleet}-5 put_back\nwhy\n"), Install), (Ok(PutBack), false));
        assert_eq!(try_in(&format!("{fleet}-5 dancing\n"), Keep), (Ok(Other), false));
        let late = try_in(&format!("{fleet}-6 prepared\n\n"), Prepare);
        assert_eq!(late, (Err(ProblemCode::StaleFence), false));

        let refusal = installer.instruct(&order(Prepare)).unwrap_err();
        assert_eq!(refusal.detail, "it is not an installed host");
    }
}
